"""The peers do the same work as our kernels."""

from functools import partial

import numpy as np
import pytest

from tuning import peers
from tuning.cases import example_arguments
from tuning.programs import GALLERY, PROGRAMS, VARIANTS
from workbench.runtime.launcher.arrays import to_numpy, to_torch

NOT_ON_A_CPU = ("cudnn", "efficient")


def assert_same_work(name, peer, convert=lambda array: array):
    program, specs = PROGRAMS[name].program, PROGRAMS[name].arguments()
    args = example_arguments(program.graph(*specs), specs)
    ours = program.reference(*args)
    theirs = peer(*(convert(a) if isinstance(a, np.ndarray) else a for a in args))
    for mine, other in zip(*(each if isinstance(each, tuple) else (each,) for each in (ours, theirs))):
        other = to_numpy(other)
        rtol = 2e-2 if other.dtype.name == "bfloat16" else 2e-3
        np.testing.assert_allclose(other.astype(float), mine, rtol=rtol, atol=1e-4)


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support")
@pytest.mark.parametrize("name", [*GALLERY, *VARIANTS])
def test_pytorch_is_timed_on_the_same_work(name):
    for label, peer in peers.in_pytorch(name).items():
        if label not in NOT_ON_A_CPU and not (label == "cublas" and "bias" in name):
            assert_same_work(name, partial(peer, pytest.importorskip("torch")), to_torch)


@pytest.mark.parametrize("name", [name for name in peers.CUPY if name != "bias_gelu"])  # it needs cupyx
def test_cupy_is_timed_on_the_same_work(name):
    assert_same_work(name, partial(peers.CUPY[name], np))


@pytest.mark.gpu
@pytest.mark.parametrize("name", peers.NATIVE)
def test_nvidias_libraries_are_timed_on_the_same_work(name):
    """The rehearsal runs this too."""
    import cupy

    assert_same_work(name, lambda *args: peers.NATIVE[name][1](cupy, *args)(), cupy.asarray)
