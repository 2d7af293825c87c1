"""Making the stored formats from a checkpoint, on request or into the cache."""
