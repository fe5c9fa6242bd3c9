"""The times that the widget calls measured, beside those of `kernel.time` on the same kernels."""

from contextlib import closing
from functools import partial

import workbench as wb
from tuning.programs import PROGRAMS

TOLERANCE = 0.15
TRIALS = 4


def cases(small):
    names = "saxpy", "softmax", "matmul_bias_relu"
    return {name: partial(run, name, "small" if small else "large") for name in names}


def run(name, size):
    """As it opens, after a move of each of two controls, and after Tune."""
    entry, times = PROGRAMS[name], {}
    args = entry.arguments(size)
    with closing(wb.explore(entry.program, *args, space="auto", target="cuda", trials=TRIALS)) as widget:

        def compare(moment):
            widget.wait()
            if not widget.stale:  # a move may be illegal
                rows = widget.frame
                for knob, value in widget.config.items():
                    rows = rows[rows[knob] == value]
                shown = rows.iloc[-1]
                assert shown.time_source.startswith("measured"), f"{moment}, the time is {shown.time_source}"
                times[moment] = {"shown": float(shown.time_ms), "timed": widget.kernel.time(*args).time_ms}

        compare("as it opens")
        movable = [
            knob for knob, control in widget.controls.items() if len(getattr(control, "options", ())) > 1
        ]
        for knob in movable[:2]:
            if control := widget.controls.get(knob):  # the first move may have taken it away
                control.index = control.index - 1 if control.index else 1
                compare(f"after a move of {knob}")
        widget.tune(wait=True)
        assert widget.result and widget.result.measured, "Tune gave no measured result"
        compare("after Tune")
    off = [moment for moment, ms in times.items() if abs(ms["shown"] / ms["timed"] - 1) > TOLERANCE]
    return {"ms": times} | ({"error": f"the time that it shows is off {', '.join(off)}"} if off else {})
