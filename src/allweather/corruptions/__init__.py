"""Image operators, their schedules and the named suites. They know no simulator."""
