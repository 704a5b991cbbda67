"""`Corrupt` for any environment: cameras, layouts, stacks, and the vector and SB3 forms."""
