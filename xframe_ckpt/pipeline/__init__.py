"""What the jobs share: opening a source, the steps in between, and writing the result."""
