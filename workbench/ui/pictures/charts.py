"""Charts of speed: the roofline, times side by side, and the times of all that was tried."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

from workbench.search.history import Dot, HistoryChart
from workbench.ui.hover_texts import hover_text
from workbench.ui.pictures.canvas import BLUE, EMPTY, ORANGE, TINTS, WIDTH, Canvas, Picture, width_of
from workbench.ui.profiled_kernel import ProfiledKernel
from workbench.wording import duration, ratio, scaled, shortened

BY_HAND, BY_TUNER = "by hand", "by the tuner"  # the series of the history
_LEFT, _RIGHT, _TOP = 76, WIDTH - 14, 24  # the edges of the plotting area, in pixels
_NOTABLE_OVERHEAD = 0.1  # the share of the time from which a caption mentions launch overhead


class LogScale:
    """Maps a range of positive values, widened to round ones, onto a range of pixels."""

    def __init__(self, values: Iterable[float], start: float, end: float) -> None:
        low, high = min(listed := list(values)) / 1.05, max(listed) * 1.05
        decades = range(math.floor(math.log10(low)) - 1, math.ceil(math.log10(high)) + 2)
        digits = (1,) if high > 200 * low else (1, 2, 5) if high > 4 * low else (1, 1.5, 2, 3, 4, 5, 7)
        round_values = [digit * 10.0**decade for decade in decades for digit in digits]
        self.low = max(value for value in round_values if value <= low)
        self.high = min(value for value in round_values if value >= high)
        self.ticks = [value for value in round_values if self.low <= value <= self.high]
        self.start, self.end = start, end

    def __call__(self, value: float) -> float:
        return self.start + (self.end - self.start) * math.log(value / self.low, self.high / self.low)


def _time_sources(kernels: Mapping[str, ProfiledKernel]) -> str:
    sources = {name: shown.time_source for name, shown in kernels.items()}
    if len(set(sources.values())) == 1:
        return next(iter(sources.values()))
    return "; ".join(f"{source} ({name})" for name, source in sources.items())


def _y_axis(canvas: Canvas, scale: LogScale, text_of: Callable[[float], str]) -> None:
    for tick in scale.ticks:
        canvas.line((_LEFT, scale(tick)), (_RIGHT, scale(tick)), faint=True)
        canvas.text(_LEFT - 6, scale(tick) + 4, text_of(tick), 11, "end")
    canvas.line((_LEFT, scale.end), (_LEFT, scale.start), (_RIGHT, scale.start))


def _bars(
    rows: Sequence[tuple[str, float, str]], full: float, track: bool = False
) -> tuple[str, float, tuple[str, ...]]:
    """A labelled bar for each (name, value, remark), as the shapes, height and findings of a Picture."""
    canvas, y = Canvas(), 0.0
    for name, value, remark in rows:
        canvas.text(WIDTH, y + 12, remark, anchor="end")
        canvas.text(0, y + 12, shortened(name, int((WIDTH - width_of(remark, 13)) / width_of(" ", 13))))
        if track:
            canvas.box(0, y + 16, WIDTH, 12, EMPTY)
        canvas.box(0, y + 16, max(WIDTH * min(value / full, 1), 1), 12, BLUE)
        y += 34
    return canvas.markup(), y - 6, tuple(f"{name}: {remark}" for name, _, remark in rows)


def times(kernels: Mapping[str, ProfiledKernel]) -> Picture:
    """A bar for each kernel's time, compared with the first kernel's."""
    first, *_ = kernels
    rows = []
    for name, shown in kernels.items():
        against = ratio(shown.time_ms, kernels[first].time_ms).removesuffix(" than").removesuffix(" as")
        rows.append((name, shown.time_ms, duration(shown.time_ms) + f", {against}" * (name != first)))
    caption = "Shorter is better." + f" Each is compared with {first}." * (len(rows) > 1)
    return Picture(f"Time, {_time_sources(kernels)}", caption, *_bars(rows, max(row[1] for row in rows) or 1))


def roofline(kernels: Mapping[str, ProfiledKernel]) -> Picture:
    """Speed against arithmetic intensity. Tensor cores and ordinary cores each get their own roof."""
    kernels = {name: shown for name, shown in kernels.items() if shown.time_ms and shown.profile.bytes}
    if not kernels:
        return Picture("Roofline", "Nothing is launched.")
    *_, last = kernels.values()
    roof, title = last.profile.roofline, f"Roofline of the {last.profile.target.name}"
    if not all(shown.profile.flops for shown in kernels.values()):
        return _bandwidth(title, kernels, roof.bandwidth)
    points = {name: (k.profile.intensity, k.profile.flops / k.time_ms * 1e3) for name, k in kernels.items()}
    intensities, speeds = zip(*points.values())
    bottom = 210
    peaks = sorted({shown.profile.roofline.peak_flops for shown in kernels.values()})
    ridges = [peak / roof.bandwidth for peak in peaks]
    x = LogScale([min(intensities) / 2, max(intensities) * 2, ridges[0] / 20, ridges[-1] * 10], _LEFT, _RIGHT)
    y = LogScale([*speeds, max(peaks) * 1.5, x.low * roof.bandwidth], bottom, _TOP)
    canvas = Canvas()
    canvas.text(0, 11, "speed", 11)
    _y_axis(canvas, y, lambda value: scaled(value, "FLOP/s"))
    for tick in x.ticks:
        canvas.text(x(tick), bottom + 15, f"{tick:g}", 11, "middle")
    x_label = "FLOPs for each byte that must cross the memory bus"
    canvas.text((_LEFT + _RIGHT) / 2, bottom + 32, x_label, 11, "middle")
    for peak, ridge in zip(peaks, ridges):
        canvas.line((_LEFT, y(x.low * roof.bandwidth)), (x(ridge), y(peak)), (_RIGHT, y(peak)), width=2)
        canvas.text(_RIGHT, y(peak) - 6, f"arithmetic: {scaled(peak, 'FLOP/s')}", 11, "end")
    memory = f"memory: {scaled(roof.bandwidth, 'B/s')}"
    slope = ridges[0] / 2  # its label ends here, unless that leaves it no room
    canvas.text(max(x(slope) - 8, _LEFT + 100), y(slope * roof.bandwidth) - 4, memory, 11, "end")
    for number, (name, (intensity, speed)) in enumerate(points.items()):
        own = kernels[name].profile.roofline
        share, key_y = speed / min(own.peak_flops, intensity * roof.bandwidth), bottom + 50 + 18 * number
        for across, down in ((x(intensity), y(speed)), (8, key_y)):
            canvas.marker(across, down, TINTS[number % len(TINTS)], diamond=number % 2 == 1)
        canvas.text(22, key_y + 4, shortened(name, 40), bold=True)
        canvas.text(
            _RIGHT, key_y + 4, f"{_percent(share)} of its roof", 12, "end", hover=hover_text("roofline")
        )
    caption = (
        f"No kernel can lie above the line. At {roof.intensity:,.4g} FLOPs a byte this program is under the "
        f"{'memory' if roof.bound == 'memory' else 'arithmetic'} roof. {_speeds_remark(kernels)}"
    )
    return Picture(title, caption, canvas.markup(), bottom + 42 + 18 * len(points))


def _speeds_remark(kernels: Mapping[str, ProfiledKernel]) -> str:
    """The caption's ending: whether speeds are measured or predicted, and any notable launch overhead."""
    *_, (name, last) = kernels.items()
    share = last.profile.terms["launch"] / last.profile.predicted_ms
    whose = f" of {name}" * (len(kernels) > 1)
    overhead = f" Roofs leave out launch overhead, which is {share:.0%} of the predicted time{whose}."
    return f"Speeds are {_time_sources(kernels)}." + overhead * (share >= _NOTABLE_OVERHEAD)


def _percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.01 else "under 1%"


def _bandwidth(title: str, kernels: Mapping[str, ProfiledKernel], peak: float) -> Picture:
    """The roofline of kernels that do no arithmetic: bars of their share of the peak bandwidth."""
    speeds = {name: shown.profile.bytes / shown.time_ms * 1e3 for name, shown in kernels.items()}
    rows = [
        (name, speed, f"{scaled(speed, 'B/s')}, {_percent(speed / peak)}") for name, speed in speeds.items()
    ]
    caption = (
        f"With no floating-point arithmetic, the only roof is the memory's {scaled(peak, 'B/s')}. "
        + _speeds_remark(kernels)
    )
    return Picture(title, caption, *_bars(rows, peak, track=True))


def history(dots: Sequence[Dot], current: int | None, source: str) -> Picture:
    """Plot the time of each History row and the best so far, with a box round the row numbered `current`."""
    title = "Everything tried"
    if not dots:
        return Picture(title, "None has a time yet.")
    canvas, bottom = Canvas(), 130
    chart = HistoryChart(dots, outlier=math.inf)  # keep slow rows too: they show the gain
    y = LogScale([dot.time_ms for dot in chart.plotted], bottom, _TOP + 4)
    _y_axis(canvas, y, duration)
    first, span = dots[0].number, max(dots[-1].number - dots[0].number, 8)

    def x(number: int) -> float:
        return _LEFT + 14 + (_RIGHT - _LEFT - 28) * (number - first) / span

    for number in range(first, first + span + 1, -(-span // 12)):
        canvas.text(x(number), bottom + 15, number, 11, "middle")
    canvas.text((_LEFT + _RIGHT) / 2, bottom + 31, "row, in the order tried", 11, "middle")
    steps = zip(chart.numbers, [chart.best_so_far[0], *chart.best_so_far], chart.best_so_far)
    canvas.line(*((x(number), y(best)) for number, *pair in steps for best in pair))
    for dot in chart.plotted:
        by_tuner = dot.series == BY_TUNER
        canvas.marker(x(dot.number), y(dot.time_ms), ORANGE if by_tuner else BLUE, by_tuner)
        if dot.number == current:
            canvas.outline(x(dot.number) - 9, y(dot.time_ms) - 9, 18, 18)
    keys = {BY_HAND: 82, BY_TUNER: 157, "current": 252, "best so far": 325}
    canvas.marker(keys[BY_HAND], 8, BLUE)
    canvas.marker(keys[BY_TUNER], 8, ORANGE, diamond=True)
    canvas.outline(keys["current"] - 6, 2, 12, 12)
    canvas.line((keys["best so far"] - 7, 8), (keys["best so far"] + 7, 8))
    for name, across in keys.items():
        canvas.text(across + 12, 12, name, 11)
    return Picture(title, f"Times are {source}; lower is better.", canvas.markup(), bottom + 34)
