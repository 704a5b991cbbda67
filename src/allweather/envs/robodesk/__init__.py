"""RoboDesk with a TV."""
