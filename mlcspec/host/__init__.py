"""This machine: its CPU, NVIDIA's libraries, the C++ compiler and the cache's files."""
