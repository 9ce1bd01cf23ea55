"""Training state: finding each part in a checkpoint, and carrying optimizers between frameworks."""
