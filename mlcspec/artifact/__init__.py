"""The stored formats: weights, config and library."""
