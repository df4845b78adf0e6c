"""The rows that an audit scores, and the few numbers that it keeps of each model."""
