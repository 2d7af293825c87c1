"""Relax graphs and TIR kernels, built into one library."""
