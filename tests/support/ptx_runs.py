"""Runs CUDA on the PTX simulator."""

import numpy as np
import pytest

from workbench.cuda.handwritten import compile_kernel, read_source
from workbench.sim import Fault, ptx
from workbench.targets import A100


def launch(source, grid, block, *args, shared=0, target=A100):
    """Run with every check on, and write the arrays in place. It returns the notes."""
    pytest.importorskip("cuda.bindings.nvrtc")
    cuda = compile_kernel(read_source(source), target.arch)
    arguments = [
        ptx.ParameterValue(name, pointers={0: ptx.GlobalArray(name, arg.dtype, arg.shape, arg)})
        if isinstance(arg, np.ndarray)
        else ptx.ParameterValue(name, np.array(arg, ctype.dtype).tobytes())
        for (name, ctype), arg in zip(cuda.parameters, args, strict=True)
    ]
    grid, block = ((*np.atleast_1d(extents).tolist(), 1, 1)[:3] for extents in (grid, block))
    shape = ptx.PtxLaunch(grid, block, arguments, target, shared)
    run = ptx.run(
        ptx.PtxProgram(cuda.module, cuda.entry, cuda), shape, output=lambda text: print(text, end="")
    )
    for array in shape.arrays:
        array.data[...] = run.contents(array)
    return run.notes


def fault_of(source, *args, **options):
    """The fault of a launch, which must be on the line that is marked `// here`."""
    with pytest.raises(Fault) as caught:
        launch(source, *args, **options)
    assert "// here" in source.split("\n")[caught.value.line - 1], caught.value
    return caught.value
