"""Conversation templates and their stop tokens."""
