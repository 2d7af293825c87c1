"""Training a draft head on the target's own answers. The only package that imports torch."""
