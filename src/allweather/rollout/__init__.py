"""The policy interface, the batched runner and episode files."""
