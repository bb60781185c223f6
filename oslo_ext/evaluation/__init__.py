"""Scores the denoisers on clean data to which noise is added."""
