"""Turning what `--policy` names into a policy."""
