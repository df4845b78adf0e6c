"""The adapters of a SISA ensemble as one language model, and its folder for PEFT."""
