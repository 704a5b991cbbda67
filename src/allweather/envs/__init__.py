"""Tasks, and the environments that they build."""
