"""The HTTP server: routes, guards, metrics and shutdown."""
