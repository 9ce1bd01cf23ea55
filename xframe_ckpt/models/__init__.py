"""Live models: what they hold, the rules attached to them, and writing into them."""
