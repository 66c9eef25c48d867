"""A fit as ArviZ's groups."""
