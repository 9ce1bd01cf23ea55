"""Converting between PyTorch's and Paddle's ways of storing a layer."""
