"""Frames, and reading and writing video and pictures."""
