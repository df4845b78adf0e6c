"""From files to texts, and from texts to the rows of a Dataset."""
