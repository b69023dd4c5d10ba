"""The language model as both roles see it: its files, tokenizer, flat weights and module."""
