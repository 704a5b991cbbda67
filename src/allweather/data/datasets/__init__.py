"""Robot datasets, read and rewritten without their own packages."""
