"""The adapter as it is deployed: its networks, its runtime, its export and `Adapt`."""
