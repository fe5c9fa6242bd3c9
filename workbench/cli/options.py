"""The command line's parser and help texts."""

import re
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from workbench import __version__

_TUNE_HELP = """\
The program's arguments, in order or as NAME=VALUE:
  4096  128x64  128x64:float16   a tensor of that shape
  nx1024                         with a symbolic size, whose values --sizes gives
  128x64:F  8x3x32x32:0,2,3,1    stored transposed, or with its dimensions in that order, slowest first
  weights.npy                    a tensor with that data
  2.0  -1e-3  true               a scalar
  stride=2  mode=relu            a scalar or a constant; after a name, 2 is a number, not a shape
  negate=false  window=3,3       a constant has the type of its annotation or its default

For FILE.cu or FILE.ptx, a shape gives random values of the pointer's type. Also: 128x64:zeros, and null.
A FORMULA is arithmetic on knobs, defines and whole numbers given as NAME=VALUE, such as "ceil(n / TILE)".

Examples:
  workbench tune softmax
  workbench tune matmul 1024x512 512x2048 --dtype float16 --csv matmul.csv
  workbench tune softmax nx1024 --sizes n=1,64,4096 --export kernels
  workbench tune mine.py:scale 2.0 1000000 --space tiled --storage mine.log
  workbench tune add.cu 4096 4096:zeros n=4096 --knob THREADS=64,128,256 --block THREADS --size n
"""
_NEGATIVE = re.compile(r"-([\d.][\d._]*e[-+]?\d+|\d[\d_]*\.|inf(inity)?|nan)", re.I)
# JupyterLab's options that take no value. It may not be installed, so it cannot be asked.
JUPYTER_FLAGS = {
    *("allow-root", "autoreload", "collaborative", "core-mode", "custom-css", "debug", "dev-mode"),
    *("expose-app-in-browser", "extensions-in-dev-mode", "generate-config", "no-browser", "no-script"),
    *("script", "show-config", "show-config-json", "skip-dev-build", "splice-source", "watch", "y"),
}


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See `{self.prog} --help`.\n")


def _lab(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s [folder] [--copy-only] [JupyterLab's options]"
    parser.epilog = "Other options go to JupyterLab: --no-browser, --port=8890, ..."
    parser.add_argument("folder", nargs="?", type=Path, default="workbench-course", help="(%(default)s)")
    parser.add_argument("--copy-only", action="store_true", help="do not open JupyterLab")


def _tune(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s program [argument ...] [options]"
    parser.epilog = _TUNE_HELP
    add = parser.add_argument
    add(
        "program",
        nargs="?",
        help="a name from the gallery, FILE.py:NAME, FILE.cu[:KERNEL] or FILE.ptx; none lists the gallery",
    )
    add(
        "arguments",
        nargs="*",
        type=str.lstrip,
        metavar="argument",
        help="see below; a gallery program has its own",
    )
    add("--dtype", help="of the shapes that name none (float32)")
    add("--space", metavar="[FILE.py:]NAME", help="a function of a schedule and `knob` (a derived one)")
    add("--out", metavar="NAME,...", help="time calls in place: the argument that each result goes to, or _")
    add("--sizes", action="append", metavar="NAME=A,B,...", help="the values to tune a symbolic size at")
    add("--trials", type=int, metavar="N", help="configurations to evaluate, stored ones included")
    add("--timeout", type=float, metavar="SECONDS", help="stop after this long")
    add("--seed", type=int, metavar="N", help="make the search repeatable")
    add("--target", help="cuda, sim, sim:a100, ... (the GPU if there is one, else sim)")
    add("--storage", type=Path, metavar="FILE", help="keep each trial here; the same command resumes")
    add("--csv", type=Path, metavar="FILE", help="write the table of trials")
    add("--export", type=Path, metavar="FOLDER", help="write the best kernel's CUDA and a launcher")
    add = parser.add_argument_group("for FILE.cu and FILE.ptx").add_argument
    add("--knob", action="append", metavar="NAME=A,B,...", help="a macro's choices; or FIRST..LAST..STEP")
    add("--define", action="append", metavar="NAME=VALUE", help="a macro with one value")
    add("--block", metavar="FORMULAS", help="the threads of a block in x, y and z")
    add("--size", metavar="FORMULAS", help="the elements that the grid must cover in x, y and z")
    add("--per-block", metavar="FORMULAS", help="those that one block covers (one for each thread)")
    add("--grid", metavar="FORMULAS", help="the blocks in x, y and z, in place of --size")
    add("--shared", metavar="FORMULA", help="the bytes of dynamic shared memory (0)")
    add("--restrict", action="append", metavar="FORMULA", help="a condition that configurations must meet")
    add("--symbol", action="append", metavar="NAME=VALUE", help="numbers or FILE.npy for a __constant__")
    add("--against", metavar="FILE.py[:NAME]", help="the same job in NumPy (the first configuration)")
    add("--rtol", type=float, metavar="X", help="the relative tolerance (by the dtype and the sizes)")
    add("--atol", type=float, metavar="X", help="the absolute one")
    add("--no-sanitize", action="store_true", default=None, help="on a GPU, do not look for races")
    add("--nvrtc", action="append", metavar="OPTION", help="for the compiler, as in --nvrtc=--use_fast_math")


def _doctor(parser: ArgumentParser) -> None:
    parser.add_argument("--extra", action="store_true", help="print only the extra that fits this machine")


_COMMANDS = {
    "lab": (_lab, "copy the course to a folder, and open JupyterLab there"),
    "tune": (_tune, "search for a program's fastest schedule, or a CUDA kernel's fastest configuration"),
    "doctor": (_doctor, "say what was found on this machine, and what to install"),
}


def parse(argv: Sequence[str]) -> Namespace:
    """The chosen command and its options. On a mistake or `--help` it prints and exits."""
    top = _Parser(prog="workbench", description="Write, schedule, simulate and tune GPU kernels.")
    top.add_argument("--version", action="version", version=f"workbench {__version__}")
    commands = top.add_subparsers(dest="command", metavar="command", required=True)
    for name, (add_options, summary) in _COMMANDS.items():
        parser = commands.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            formatter_class=RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        parser.set_defaults(command=name)
        add_options(parser)
    if not argv or argv[0] not in _COMMANDS:
        top.parse_args(argv[:1] or ["--help"])  # prints the help, the version or a mistake, and exits
    # The command's own parser, unlike the top one, lets options stand between the program's arguments.
    chosen = commands.choices[argv[0]]
    if argv[0] != "lab":
        # argparse mistakes -1e3 and -inf for options. A leading space, stripped later, prevents that.
        marked = [f" {word}" if _NEGATIVE.fullmatch(word) else word for word in argv[1:]]
        return chosen.parse_intermixed_args(marked)
    ours, jupyter = _split_lab_words(argv[1:])
    return chosen.parse_args(ours, Namespace(jupyter=jupyter))


def _split_lab_words(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Separate `lab`'s own arguments from JupyterLab's, to which the 8890 of `--port 8890` belongs."""
    ours, jupyter = list[str](), list[str]()
    wants_value = False
    for word in words:
        is_option = word.startswith("-")
        is_ours = word in ("--copy-only", "-h", "--help") or not (is_option or wants_value)
        (ours if is_ours else jupyter).append(word)
        wants_value = is_option and not is_ours and "=" not in word and word.lstrip("-") not in JUPYTER_FLAGS
    return ours, jupyter
