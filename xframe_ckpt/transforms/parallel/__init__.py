"""Tensor parallelism: how each tensor is cut across ranks, and folders with one file for each rank."""
