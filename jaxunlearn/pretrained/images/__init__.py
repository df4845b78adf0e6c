"""Image encoders: decoding, the checkpoint's own preprocessing, and the networks."""
