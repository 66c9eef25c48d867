"""``CDVAE`` and ``MixedEffects``: settings in, a ``Fit`` out."""
