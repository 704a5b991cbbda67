"""Errors, files, run folders, seeds and progress."""
