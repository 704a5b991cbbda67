"""One module or small package per algorithm."""
