"""``python -m cdvae_pyro`` is the command ``cdvae-pyro``."""

from cdvae_pyro.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
