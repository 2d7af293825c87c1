"""What to guess, and how much of it to verify."""
