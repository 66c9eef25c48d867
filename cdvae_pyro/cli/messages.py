"""Errors as one line, in the command's own terms."""

import re
import sys
from typing import Any

from cdvae_pyro.errors import CdvaeError

_KEYWORDS = (
    "treated|exposure|probability|available|cluster|ends|horizon|"
    "sheet|decimal|encoding|likelihood|device"
)
#: The library's advice names keywords, and the command's must name options.
_REWORDINGS: tuple[tuple[str, Any], ...] = (
    (r"dayfirst=True or False( to read_panel[^,]*)?", "--dayfirst or --no-dayfirst"),
    (r"treatment=(Arms|Dose)\((.+?)\)(?= if)", lambda found: f"--{found[1].lower()} {found[2]}"),
    (r"write Dose\(column\)", "write --dose COLUMN"),
    (r"Arms\(column, reference=...\)", "--arms COLUMN=REFERENCE"),
    (r"(Panel )?event=False", "--no-event"),
    (r"give average_effect a plan= and a versus=", "see strategies.csv"),
    (r"(?<!\S)plan=", "--plan"),
    (r"cp.Shift\(by=...\)", "observed+5"),
    (r"^treatment(\[.+?\])?(?= holds)", "--set"),
    (r"^versus(\[.+?\])?(?= holds)", "--versus"),
    (r"(?<!\S)treatment=", "--set "),
    (r"(?<!\S)versus=", "--versus "),
    (rf"(?<!\S)({_KEYWORDS})=(?=['\"\w])", r"--\1 "),
    (rf"(?<!\S)({_KEYWORDS})=", r"--\1"),
    (r"fit.diagnose\(panel\)", "The report's diagnosis"),
    (r'try confounding="lasting"', "try --confounding lasting"),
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
