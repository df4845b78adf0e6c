"""Readers for the files that configs name. Nothing here is public."""
