"""Rounding weights with regard to what they will multiply."""
