"""`bench`: speeds beside their baselines."""
