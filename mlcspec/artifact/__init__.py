"""What the stages hand each other: weights, config and library."""
