"""What `CheckpointManager` needs to save a step."""
