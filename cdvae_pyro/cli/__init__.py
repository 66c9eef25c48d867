"""The command ``cdvae-pyro``. Nothing heavy is imported until its arguments have been checked."""

import io
import sys
import warnings
from collections.abc import Sequence

from cdvae_pyro.cli import commands, messages
from cdvae_pyro.cli.arguments import parser

#: The shell's status for a program that Ctrl-C ended.
INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status."""
    options = (arguments := parser()).parse_args(argv)
    if options.command == "fit" and not options.treatments:
        arguments.error("fit needs at least one of --treatment, --arms and --dose")
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A column name that the terminal cannot show must not end a long run.
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: messages.tell(f"warning: {message}")
            getattr(commands, options.command)(options)
    except KeyboardInterrupt as interrupt:
        messages.tell(f"interrupted. {interrupt}")
        return INTERRUPTED
    except Exception as error:
        if sys.flags.dev_mode:
            raise
        messages.tell(f"error: {messages.explain(error)}")
        return 1
    return 0
