"""For nbval: the lessons on CUDA are skipped where there is no NVRTC."""

from tests.course.lessons import CUDA_LESSONS, needs_nvrtc


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path in CUDA_LESSONS:
            item.add_marker(needs_nvrtc)
