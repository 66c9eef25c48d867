"""Individual treatment effects over time."""
