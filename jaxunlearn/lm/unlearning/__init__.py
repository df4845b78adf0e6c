"""The methods that make a language model forget, and the loop that they share."""
