"""Hugging Face checkpoints: finding, reading and writing their files."""
