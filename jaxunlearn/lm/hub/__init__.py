"""Hugging Face's files: weights, tokenizers and generation settings."""
