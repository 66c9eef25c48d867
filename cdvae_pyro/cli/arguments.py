"""The command's arguments."""

import argparse
import csv
from pathlib import Path
from typing import NoReturn

from cdvae_pyro.version import __version__

# Written out, because the modules that define them take seconds to import.
LIKELIHOODS = (
    "normal", "student_t", "lognormal", "gamma", "growth", "hurdle_lognormal", "hurdle_gamma",
    "bernoulli", "poisson", "negative_binomial", "zero_inflated_poisson",
)  # fmt: skip
SCENARIOS = (
    "exponential", "counts", "binary", "mixed_linear", "homogeneous", "responsive", "confounded",
    "absorbing", "calendar", "drifting", "autoregressive",
)  # fmt: skip
#: The simulations with other treatments than one that is on or off.
STUDIES = ("doses", "diets", "combined", "tumour")
_FILE = "a CSV, TSV, Excel, Parquet or Stata file with one row per unit and period"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"cdvae-pyro: error: {' '.join(message.split())}. See {self.prog} --help.\n")


def parser() -> argparse.ArgumentParser:
    """The parser of ``cdvae-pyro`` and its four subcommands."""
    top = _Parser(
        prog="cdvae-pyro", description="Individual treatment effects over time, from panel data."
    )
    top.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = top.add_subparsers(dest="command", required=True)
    for name, summary, add_arguments in (
        ("demo", "fit a simulated and a real panel", _demo),
        ("fit", "fit a file; write its effects, the fit and a report", _fit),
        ("effects", "apply a saved fit to a file", _effects),
        ("simulate", "write a simulated panel with its true effects", _simulate),
    ):
        command = commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.")
        add_arguments(command)
        command.add_argument("--seed", type=int, default=0, metavar="N", help="default: 0")
        command.add_argument("--overwrite", action="store_true", help="replace earlier output")
    return top


def _demo(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--out", type=_path, metavar="DIR", help="default: a new folder demo-output, -2, -3, ..."
    )


def _fit(command: argparse.ArgumentParser) -> None:
    command.add_argument("file", type=_path, metavar="FILE", help=_FILE)
    columns = command.add_argument_group("columns")
    for role, holds in {
        "unit": "each row's unit",
        "time": "its period",
        "outcome": "its outcome",
    }.items():
        columns.add_argument(f"--{role}", required=True, metavar="COLUMN", help=holds)
    for option, holds in {
        "treatment": "a treatment that takes two values",
        "arms": "a treatment with several arms, as COLUMN or COLUMN=REFERENCE",
        "dose": "a treatment that is an amount",
    }.items():
        columns.add_argument(
            f"--{option}",
            dest="treatments",
            type=lambda text, option=option: (option, text),  # type: ignore[misc]
            action="append",
            metavar="COLUMN",
            help=f"{holds}; give one or more of these three",
        )
    columns.add_argument(
        "--covariates",
        type=_names,
        action="extend",
        default=[],
        metavar="A,B",
        help="what was measured before the row's treatment; default: none",
    )
    columns.add_argument("--exposure", metavar="COLUMN", help="for counts, such as weeks at risk")
    columns.add_argument("--treated", metavar="LABEL", help="unless it is 1, yes or true")
    columns.add_argument(
        "--probability",
        action="append",
        metavar="VALUE",
        help="the known chance of treatment, as a number or a column; for arms, each ARM=VALUE",
    )
    columns.add_argument("--available", metavar="COLUMN", help="1 where treatment was possible")
    columns.add_argument("--cluster", metavar="COLUMN", help="units that share treatment or shocks")
    columns.add_argument("--ends", metavar="COLUMN", help="1 where an event ends the record")
    columns.add_argument(
        "--event",
        action=argparse.BooleanOptionalAction,
        help="whether the outcome is itself such an event; default: if every 1 ends its record",
    )
    _reading(command)

    model = command.add_argument_group("model")
    model.add_argument(
        "--model", choices=("cdvae", "mixed"), default="cdvae", help="default: cdvae"
    )
    model.add_argument(
        "--likelihood",
        choices=("auto", *LIKELIHOODS),
        default="auto",
        metavar="FAMILY",
        help="%(choices)s; default: auto, which goes by the outcome",
    )
    model.add_argument(
        "--latent",
        choices=("static", "drifting"),
        default="static",
        help="whether a unit's hidden traits change over time; default: static",
    )
    model.add_argument(
        "--confounding",
        choices=("auto", "none", "lasting"),
        default="auto",
        help="whether lasting traits drive treatment; default: auto, as far as the data say",
    )
    model.add_argument("--device", default="cpu", help="cpu (the default) or cuda")
    model.add_argument(
        "--checkpoint", type=_path, metavar="FILE", help="keep training's state here, and resume it"
    )
    _drawing(command)
    command.add_argument(
        "--out",
        type=_path,
        required=True,
        metavar="DIR",
        help="the folder for effects.csv, fit.safetensors, report.html and any strategies.csv",
    )


def _effects(command: argparse.ArgumentParser) -> None:
    command.add_argument("fit", type=_path, metavar="FIT", help="a saved fit")
    command.add_argument("file", type=_path, metavar="FILE", help=f"{_FILE}, and the fit's columns")
    _reading(command)
    _drawing(command)
    _table_out(command, "effects.csv")


def _simulate(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "scenario", choices=SCENARIOS + STUDIES, metavar="SCENARIO", help="%(choices)s"
    )
    for size in ("--units", "--periods"):
        command.add_argument(size, type=int, metavar="N", help="default: the scenario's own")
    _table_out(command, "panel.csv")


def _reading(command: argparse.ArgumentParser) -> None:
    group = command.add_argument_group("reading (needed only where the file is ambiguous)")
    group.add_argument("--sheet", metavar="NAME", help="a workbook's sheet")
    group.add_argument(
        "--dayfirst", action=argparse.BooleanOptionalAction, help="whether 01/02 is in February"
    )
    group.add_argument("--decimal", choices=(".", ","), metavar="MARK", help="'.' or ','")
    group.add_argument("--encoding", metavar="NAME", help="of a text file, such as cp1251")


def _drawing(command: argparse.ArgumentParser) -> None:
    group = command.add_argument_group("effects")
    group.add_argument(
        "--given",
        choices=("all", "past"),
        default="all",
        help="use each unit's whole record, to look back (the default), or its past, to decide",
    )
    for option, holds in {
        "set": "the treatment whose effect is wanted: an arm, a dose, observed, observed+5 or "
        "observed*1.1; repeat it as COLUMN=VALUE for several treatments; default: each arm, and a "
        "modest shift of each dose",
        "versus": "what that is against; default: the reference arm, no dose or no shift",
    }.items():
        group.add_argument(f"--{option}", action="append", metavar="VALUE", help=holds)
    group.add_argument("--draws", type=int, default=400, metavar="N", help="default: 400")
    group = command.add_argument_group("whole strategies, from each unit's entry")
    for option, holds in {
        "plan": "a value as for --set, or one for each step, as in 1,1,0",
        "plan-versus": "the plan that it is against",
    }.items():
        group.add_argument(f"--{option}", action="append", metavar="STEPS", help=holds)
    group.add_argument(
        "--horizon", type=int, metavar="N", help="steps; default: the longest record"
    )


def _table_out(command: argparse.ArgumentParser, default: str) -> None:
    command.add_argument(
        "--out",
        type=_table_path,
        default=default,
        metavar="FILE",
        help="a .csv, .tsv or .parquet file; default: %(default)s",
    )


def _names(text: str) -> list[str]:
    """Names between commas. One that holds a comma goes in double quotes, as in a CSV header."""
    names = next(csv.reader([text.replace("\n", " ")], skipinitialspace=True), [])
    return [name.strip() for name in names if name.strip()]


def _path(text: str) -> Path:
    if "://" in text:
        raise argparse.ArgumentTypeError(f"{text!r} is not a local path")
    return Path(text).expanduser() if text.startswith("~/") else Path(text)


def _table_path(text: str) -> Path:
    path = _path(text)
    if path.suffix.lower() not in (".csv", ".tsv", ".parquet"):
        raise argparse.ArgumentTypeError(f"{text!r} must end in .csv, .tsv or .parquet")
    return path
