"""Teaching an adapter: batches, the mix of corruptions, losses and validation."""
