"""The parts of a GPU bundle. Each is made once, and kept for later builds."""
