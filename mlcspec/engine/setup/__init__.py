"""From options to a loop."""
