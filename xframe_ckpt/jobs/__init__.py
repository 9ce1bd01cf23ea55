"""The public calls. Each runs the same steps in the same order, and only the last one differs."""
