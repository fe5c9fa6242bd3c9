import pytest

import workbench as wb


@pytest.fixture
def explore():
    """wb.explore on the simulator. What it opens is closed after the test."""
    opened = []

    def explore(*args, target="sim", **options):
        opened.append(wb.explore(*args, target=target, **options))
        return opened[-1]

    yield explore
    for explorer in opened:
        explorer.close()
        explorer.wait()
