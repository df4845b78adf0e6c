"""Ways to find what a model still knows. Each can be used on its own."""
