"""A report as a page, a file and terminal text."""
