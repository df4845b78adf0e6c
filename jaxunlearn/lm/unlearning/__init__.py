"""The methods that make a language model forget, and the search that they share."""
