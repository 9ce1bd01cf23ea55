"""Diffs: making them, and laying them over a base as one lazy expression."""
