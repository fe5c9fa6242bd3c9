"""The `workbench` command. Only the module of the chosen command is loaded, so help comes at once."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module

from workbench.cli.options import parse
from workbench.errors import Error

_INTERRUPTED = 130  # what a shell reports after Ctrl-C


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    options = parse(sys.argv[1:] if argv is None else argv)
    try:
        return import_module(f"{__name__}.{options.command}").run(options)
    except BrokenPipeError:  # the reader has seen enough, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (Error, OSError) as error:
        print(f"workbench: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
