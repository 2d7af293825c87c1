"""Vision towers, as settings of an encoder."""
