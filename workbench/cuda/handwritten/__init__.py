"""From CUDA C++ as people write it to PTX and machine code, with line numbers kept.

files.py         `read_source`: the user's text and headers as one value that needs no disk
compilation.py   `compile_kernel`: one kernel's PTX, parameters, variables and machine code
translation.py   the texts that NVRTC is given
tokens.py        C++ tokens and directives; declarations.py groups them into declarations
host_code.py     finds what only the host needs
libraries.py     CUDA's headers, and stand-ins for the standard ones
defines.py       Python values as macros
selection.py     which kernel a name means
probe.py         C++ that makes the compiler describe types, and the reading of its answers
layouts.py       the members of structs, from debug information; dwarf.py reads that
unset_variables.py  marks that keep the compiler from hiding a read of an uninitialized variable
diagnostics.py   the compiler's errors and warnings, on the user's lines
"""

from workbench.cuda.handwritten.compilation import CudaKernel, compile_kernel
from workbench.cuda.handwritten.diagnostics import CompileError, CompilerMessage
from workbench.cuda.handwritten.files import CudaSource, read_source, read_text
from workbench.cuda.handwritten.probe import CParameter, CType, CVariable
from workbench.cuda.handwritten.selection import demangle
