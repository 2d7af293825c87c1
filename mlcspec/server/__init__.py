"""HTTP routes and metrics."""
