"""Compile language models with Apache TVM and serve them with exact speculative decoding."""
