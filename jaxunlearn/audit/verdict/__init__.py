"""The checks of a model against the references, and the decision that they lead to."""
