"""Simulators, rendering, `make` and the `Corrupt` wrapper."""
