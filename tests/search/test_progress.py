import io
import sys
import types
from unittest.mock import Mock

import pandas as pd

import workbench as wb
from workbench.search import plots, progress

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
    first, *plotted, last = updates
    assert "Choosing the first trials" in first["text/plain"] and last == {"text/plain": ""}
    assert [list(bundle) for bundle in plotted] == [["image/png"], ["image/png"]]


def test_the_live_plot_of_a_long_search_starts_narrow(monkeypatch):
    drawn, history = [], plots.SearchPlots.history
    monkeypatch.setattr("IPython.display.display", lambda *args, **options: Mock())
    monkeypatch.setattr(progress, "in_notebook", lambda: True)
    monkeypatch.setattr(progress, "REDRAW_S", 0)
    monkeypatch.setattr(plots.SearchPlots, "history", lambda *args: drawn.append(history(*args)) or drawn[-1])
    wb.replay(TABLE.head(1), trials=10_000)
    assert [figure.axes[0].get_xlim() for figure in drawn] == [(0.5, 40.5)]
