"""A file for each method, with its settings and its maths."""
