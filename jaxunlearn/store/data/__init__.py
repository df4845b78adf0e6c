"""A store's rows, in segments of sealed files, and what is kept beside them."""
