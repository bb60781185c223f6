"""Whole jobs on NumPy arrays."""
