"""Fits on disk: one safetensors file, with no pickle and no training rows."""

from cdvae_pyro.storage.fits import load, save

__all__ = ["load", "save"]
