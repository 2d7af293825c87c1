"""Scheduling, drafting, verification and sampling."""
