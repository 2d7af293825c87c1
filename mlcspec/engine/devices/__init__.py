"""Which device to run on, and whether it is exact."""
