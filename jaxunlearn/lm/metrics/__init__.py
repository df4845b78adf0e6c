"""What a language model has memorised, and what it can still do."""
