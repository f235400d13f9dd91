"""What algorithms are built from. Plain PyTorch: imports no Ray."""
