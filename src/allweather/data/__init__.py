"""Episodes from our files and from recordings."""
