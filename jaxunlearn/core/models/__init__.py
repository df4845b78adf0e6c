"""A model as a pytree: its adapters, its outputs, its layers and its history."""
