"""A fit's results for one panel, as one self-contained web page."""

from cdvae_pyro.report.page import Report

__all__ = ["Report"]
