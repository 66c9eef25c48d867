"""Fits on disk: one safetensors file, with no pickle and no training rows."""
