"""The training loop and the replay that agents share."""
