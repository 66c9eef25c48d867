"""Checks of a fit, in plain words with their numbers."""
