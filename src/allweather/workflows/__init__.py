"""Jobs that join the other parts."""
