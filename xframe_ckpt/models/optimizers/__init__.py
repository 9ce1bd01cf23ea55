"""Optimizer state: matching it to weights, and moving it between frameworks."""
