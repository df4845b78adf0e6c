"""The one atomic writer, and the format of a saved model or Dataset."""
