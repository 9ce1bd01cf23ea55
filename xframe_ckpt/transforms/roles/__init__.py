"""Finding out how a source stores each weight."""
