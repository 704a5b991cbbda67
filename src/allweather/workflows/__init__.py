"""The commands. Each is a `resolve`, which checks and plans, and then a `run`."""
