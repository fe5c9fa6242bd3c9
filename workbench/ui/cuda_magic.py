"""The `%%cuda NAME` cell magic. `workbench/__init__.py` registers it."""

import keyword
import re
import shlex
from itertools import takewhile
from typing import Any

from workbench.api import from_cuda
from workbench.errors import ArgumentError


def define_from_cell(line: str, cell: str, namespace: dict[str, Any]) -> None:
    """`line` has the variable's name, then perhaps a kernel's, and then NVRTC's options."""
    fix = 'start the cell like `%%cuda code`, or `%%cuda code "sum<float, 256>" --use_fast_math`'
    lexer = shlex.shlex(line, posix=True)
    lexer.whitespace_split, lexer.escape = True, ""  # a Windows path keeps its backslashes
    try:
        variable, *words = list(lexer) or [""]
    except ValueError as error:
        raise ArgumentError("read", f"%%cuda {line}", str(error).lower(), fix) from None
    if not variable.isidentifier() or keyword.iskeyword(variable):
        raise ArgumentError("run", f"%%cuda {line}", "it needs a name for a Python variable", fix)
    name = list(takewhile(lambda word: not re.match("-[-A-Za-z]", word), words))  # as in sum<float, 256>
    # The cell's first line stays, as a comment, so that line numbers are those that the notebook shows.
    text = f"// %%cuda {variable}\n{cell}" if cell.strip() else cell
    namespace[variable] = from_cuda(text, " ".join(name) or None, words[len(name) :])
