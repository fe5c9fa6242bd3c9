import pytest

import workbench as wb
from workbench.kernels import saxpy


def test_a_notebook_shows_the_users_line_and_the_message_alone():
    schedule = saxpy.schedule(2.0, wb.spec(8, "float32"), wb.spec(8, "float32"))
    with pytest.raises(wb.Error) as caught:
        schedule.split("ii", 4)
    place, message = caught.value._render_traceback_()
    assert place.endswith('schedule.split("ii", 4)')
    assert message.startswith("ScheduleError: cannot split 'ii': there is no such loop.")


def test_a_caught_error_displays_as_its_message():
    pretty = pytest.importorskip("IPython.lib.pretty").pretty
    assert pretty(wb.Error("run", "it", "it is late", "wait")) == "cannot run it: it is late.\nFix: wait."
