"""Files, errors, devices and progress: the parts that know nothing of control."""
