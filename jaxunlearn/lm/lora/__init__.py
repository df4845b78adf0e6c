"""LoRA adapters on a frozen decoder: adding one, merging it, and PEFT's files."""
