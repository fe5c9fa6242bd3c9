import io
import sys
import types

import pandas as pd

import workbench as wb
from workbench.search import progress

TABLE = pd.DataFrame({"x": range(4), "time_ms": [4.0, 2.0, 3.0, 5.0]})


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_terminal_gets_a_bar_and_a_log_gets_nothing(monkeypatch, capsys):
    wb.replay(TABLE, trials=4)
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(sys, "stderr", Terminal())
    wb.replay(TABLE, trials=4)
    assert "4/4" in sys.stderr.getvalue() and "best 2 ms, recorded" in sys.stderr.getvalue()


def test_a_notebook_gets_one_plot_that_is_redrawn_and_then_cleared(monkeypatch):
    updates = []
    handle = types.SimpleNamespace(update=lambda bundle, raw: updates.append(bundle))
    monkeypatch.setattr("IPython.display.display", lambda *args, **options: handle)
    monkeypatch.setattr("IPython.get_ipython", lambda: types.SimpleNamespace(kernel=None))
    monkeypatch.setattr(progress, "REDRAW_S", 0)
    wb.replay(TABLE, trials=2)
    assert [list(bundle) for bundle in updates] == [["image/png"], ["image/png"], ["text/plain"]]
