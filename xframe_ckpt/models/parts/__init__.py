"""The parts of a training run, each kind with a handler that saves and restores it."""
