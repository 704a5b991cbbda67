"""The policy interface, the batched runner and worker processes."""
