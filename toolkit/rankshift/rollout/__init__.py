"""Generating samples and scoring them."""
