"""Amortised Pyro guides: from a unit's record to a posterior over its u."""
