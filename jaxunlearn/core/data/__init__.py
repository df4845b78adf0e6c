"""Rows with stable ids, and the requests that name them."""
