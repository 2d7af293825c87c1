"""Ray's part: processes, placement, health checks, restarts and the calls between them."""
