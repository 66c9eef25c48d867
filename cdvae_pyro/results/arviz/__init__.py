"""A fit as ArviZ's groups."""

from cdvae_pyro.results.arviz.groups import to_arviz

__all__ = ["to_arviz"]
