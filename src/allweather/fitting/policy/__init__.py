"""Fitting for a policy: losses that keep what it reads."""
