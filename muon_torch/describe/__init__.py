"""What a model says of its parameters."""
