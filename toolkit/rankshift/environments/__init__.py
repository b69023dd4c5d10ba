"""Keeps a live object for each sample, of the user's class or of an adapter."""
