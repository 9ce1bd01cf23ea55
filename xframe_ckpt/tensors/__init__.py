"""The tensor protocol, its numpy and lazy backends, and the executor that streams lazy tensors."""
