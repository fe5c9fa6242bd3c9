"""For nbval: lessons run with any GPU hidden, and those on CUDA are skipped where there is no NVRTC."""

import os
from unittest.mock import patch

import pytest

from tests.course.lessons import CUDA_LESSONS, needs_nvrtc


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path in CUDA_LESSONS:
            item.add_marker(needs_nvrtc)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup():
    """A lesson's kernel starts here. Its saved outputs are the simulator's."""
    with patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):
        return (yield)
