"""The public calls. Each takes the same steps in the same order, and only the last one differs."""
