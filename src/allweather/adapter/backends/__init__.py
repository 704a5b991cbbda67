"""What runs a restorer: PyTorch, ONNX Runtime or a user's function."""
