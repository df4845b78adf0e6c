"""The decoder as pure functions of its weights."""
