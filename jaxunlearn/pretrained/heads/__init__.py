"""Heads on a frozen encoder, which every request leaves as a fresh fit would."""
