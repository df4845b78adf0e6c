"""The TOFU benchmark, from fine-tuning to the report."""
