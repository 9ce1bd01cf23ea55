"""What `CheckpointManager` needs to save and restore a step."""
