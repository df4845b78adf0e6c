"""The unlearning methods of a federation."""
