"""From what a caller asks to a store's next step. Nothing here writes."""
