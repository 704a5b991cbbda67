"""Users' Gymnasium environments as tasks."""
