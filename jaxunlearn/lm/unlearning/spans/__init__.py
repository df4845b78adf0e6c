"""What counts as forgotten: the spans that a model knows too well, and where one that never saw them would be."""
