"""Attempts to get forgotten texts back from a language model, for the audit."""
