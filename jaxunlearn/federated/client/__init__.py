"""What a client computes from its own rows."""
