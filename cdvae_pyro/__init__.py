"""Individual treatment effects over time, with adjustment variables that nobody measured.

The public names are listed in ``__init__.pyi``. Each is imported when first used, so that the
command's ``--help`` does not wait for torch.
"""

import lazy_loader

from cdvae_pyro.version import __version__  # noqa: F401

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
