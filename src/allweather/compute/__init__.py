"""Devices, precision, compiling, CUDA graphs, optimisers and weight files."""
