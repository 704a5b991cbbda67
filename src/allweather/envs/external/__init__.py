"""Users' own Gymnasium environments as tasks."""
