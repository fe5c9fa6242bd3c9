"""From the final IR to CUDA text, and from that text to machine code.

source.py       `render`: a program's launches as one file
kernel.py       one function's signature and statements
expressions.py  whole expressions, with their temporaries
operations.py   single constants, casts and operators, with NumPy's meaning
syntax.py       C++ types, literals and precedence
names.py        users' names as C++ identifiers
helpers.py      the device functions that kernels call; ptx.py has those with inline PTX
compiler.py     NVRTC; cache.py keeps its output on disk
handwritten/    CUDA that users wrote, on its way to the same compiler
"""

from workbench.cuda.compiler import (
    NO_NVRTC,
    OPTIONS,
    Compiled,
    arch_for,
    compile_source,
    export_options,
    nvrtc_version,
)
from workbench.cuda.source import Source, render
