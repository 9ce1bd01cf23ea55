"""What each tensor is to its layer, and the step from one framework's layout to the other's."""
