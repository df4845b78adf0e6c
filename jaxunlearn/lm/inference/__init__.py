"""Running the decoder on texts of any length: their likelihoods, and their continuations."""
