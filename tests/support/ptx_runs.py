"""Runs CUDA on the PTX simulator."""

import pytest

import workbench as wb
from workbench.sim import Fault
from workbench.targets import A100


def build(source, grid=1, block=1, target=A100, **options):
    pytest.importorskip("cuda.bindings.nvrtc")
    return wb.from_cuda(source).build(grid, block, target=target, **options)


def launch(source, grid, block, *args, shared=0, target=A100):
    """Run with every check on, and write the arrays in place. It returns the simulator's notes."""
    kernel = build(source, grid, block, target, shared=shared)
    return tuple(note for note in kernel.simulate(*args).notes if note not in kernel.entry.notes)


def fault_of(source, *args, **options):
    """The fault of a launch, which must be on the line that is marked `// here`."""
    with pytest.raises(Fault) as caught:
        launch(source, *args, **options)
    assert "// here" in source.split("\n")[caught.value.line - 1], caught.value
    return caught.value
