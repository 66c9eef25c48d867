"""Errors as one line, in the command's own terms."""

import re
import sys

from cdvae_pyro.errors import CdvaeError

_KEYWORDS = "treated|exposure|sheet|decimal|encoding|likelihood|device"
#: The library's advice names keywords, and the command's must name options.
_REWORDINGS = (
    (r"dayfirst=True or False( to read_panel[^,]*)?", "--dayfirst or --no-dayfirst"),
    (rf"(?<!\S)({_KEYWORDS})=(?=['\"\w])", r"--\1 "),
    (rf"(?<!\S)({_KEYWORDS})=", r"--\1"),
    (r'CDVAE\(latent="drifting"\)', "--latent drifting"),
)


def as_options(text: str) -> str:
    """Reword advice about Python keywords for the command line."""
    for keyword, option in _REWORDINGS:
        text = re.sub(keyword, option, text)
    return text


def explain(error: Exception) -> str:
    """What went wrong."""
    if isinstance(error, CdvaeError):
        return as_options(str(error))
    if isinstance(error, MemoryError):
        return "There is not enough memory. Use fewer units, covariates or draws."
    if isinstance(error, OSError):
        return str(error)
    return f"Unexpected {type(error).__name__}: {error} (PYTHONDEVMODE=1 shows the traceback)."


def tell(text: str) -> None:
    """Print one line on standard error."""
    print("cdvae-pyro:", *text.split(), file=sys.stderr)
