"""Summaries of figures: the widget's headline, the comparison table, and an error's box."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from workbench import sim
from workbench.cost_model import BOTTLENECKS
from workbench.cost_model.summary import order_of_sums
from workbench.errors import Error
from workbench.ui import markup
from workbench.ui.hover_texts import hover_text
from workbench.ui.markup import Page, escape, paragraph, title_attribute
from workbench.ui.profiled_kernel import ProfiledKernel
from workbench.ui.views.line_notes import error_notes
from workbench.wording import aligned, counted, dimensions, duration, ratio, time_source

_NOTABLE = 0.05  # the share by which NVRTC's registers must change the predicted time to be mentioned


class _Figure(NamedTuple):
    """A value to show, with its label and its hover text."""

    value: str
    name: str
    hover: str


def _figure(value: str, name: str, term: str = "") -> _Figure:
    """A figure with the hover text of `term`, which is its name by default."""
    return _Figure(value, name, hover_text(term or name))


def _counter(profiled: ProfiledKernel, value: str, name: str, *terms: str) -> _Figure:
    """One of the simulator's counts, marked if it is an estimate."""
    is_certain = value == "0" and not profiled.profile.wavefronts  # no shared memory, so no conflict
    sampled = profiled.profile.is_sampled and not is_certain
    return _Figure("≈" * sampled + value, name, hover_text(*terms, "sampled" * sampled))


def _time_ratio(current: ProfiledKernel, pinned: ProfiledKernel) -> _Figure:
    """Compare the two measured times if both exist, and else the two predictions."""
    measured = current.is_measured and pinned.is_measured
    times = [side.time_ms if measured else side.profile.predicted_ms for side in (current, pinned)]
    how, _, word = ratio(*times).rpartition(" ")
    return _figure(how, f"{word} pinned, {'measured' if measured else 'predicted'}", "against pinned")


def _headline_figures(profiled: ProfiledKernel, pinned: ProfiledKernel | None) -> Iterator[_Figure]:
    profile = profiled.refined
    kind = "measured time" if profiled.is_measured else "predicted time"
    yield _figure(duration(profiled.time_ms), profiled.time_source, kind)
    if pinned:
        yield _time_ratio(profiled, pinned)
    if len(profile.launches) == 1:
        yield _figure(dimensions(profile.launches[0].grid), "blocks")
        yield _figure(dimensions(profile.launches[0].block), "threads each", "threads")
    else:
        yield _figure(str(len(profile.launches)), "launches")
    yield _counter(profiled, f"{profile.global_efficiency:.0%}", "of moved bytes used", "bytes used")
    left = sum(access.joined_conflicts for access in profiled.profile.accesses)
    joined = f", {left:,} once joined" if left < profile.bank_conflicts else ""
    terms = "bank conflicts", "joined" * bool(joined)
    yield _counter(profiled, f"{profile.bank_conflicts:,}", f"bank conflicts{joined}", *terms)
    if profile.atomics:
        contention = max(counts.contention for counts in profile.atomics.values())
        yield _counter(profiled, f"{contention:.3g}", "threads on an atomic's address", "atomics")
    yield _figure(f"{profile.occupancy:.0%}", "occupancy")
    source = profiled.register_source(profile.registers)
    yield _figure(str(profile.registers), f"registers, {source}", "registers")


def _advice(profiled: ProfiledKernel) -> str:
    """The advice as HTML. Its steps are collapsed, so that their late arrival does not move the tabs."""
    if (advice := profiled.advice) is None:
        return paragraph("Looking for a change that helps…", quiet=True)
    if isinstance(advice, Error):
        return paragraph(f"There is no advice: {advice.reason}.", quiet=True)
    if not advice.steps:
        return paragraph(advice.words)
    return f"<details><summary>{escape(advice.words)}</summary><pre>{escape(advice.steps)}</pre></details>"


def headline(profiled: ProfiledKernel, pinned: ProfiledKernel | None = None) -> str:
    """The key figures, the bottleneck and the advice, which the widget shows above every view."""
    tiles = "".join(
        f"<div{title_attribute(figure.hover)}><b>{escape(figure.value)}</b> {escape(figure.name)}</div>"
        for figure in _headline_figures(profiled, pinned)
    )
    remarks = ["≈ marks counts that are estimated from a sample."] * profiled.profile.is_sampled
    estimated, refined = profiled.profile, profiled.refined
    if abs(refined.predicted_ms - estimated.predicted_ms) > _NOTABLE * estimated.predicted_ms:
        remarks.append(
            f"Predicted times assume an estimated {estimated.registers} registers, as Tune does. "
            f"With NVRTC's figures this one would be {duration(refined.predicted_ms)}."
        )
    if order := order_of_sums(refined):
        remarks.append(f"{order[0].upper()}{order[1:]}.")
    if isinstance(profiled.measured, Error):
        remarks.append(f"Not measured: {profiled.measured.reason}.")
    words = paragraph(refined.verdict, hover=hover_text("bottleneck")) + _advice(profiled)
    words += paragraph(" ".join(remarks), quiet=True) if remarks else ""
    return f'<div class="wb-figures">{tiles}</div><div class="wb-words">{words}</div>'


def _column(profiled: ProfiledKernel, atomic_scopes: Sequence[str]) -> Iterator[_Figure]:
    """One kernel's figures in the comparison. `atomic_scopes` are those in which any kernel has atomics."""
    profile, gpu = profiled.refined, profiled.profile.target.name
    if profiled.is_measured:
        yield _figure(duration(profiled.time_ms), f"time, {profiled.time_source}", "measured time")
    yield _figure(duration(profiled.profile.predicted_ms), f"time, {time_source(gpu)}", "predicted time")
    yield _figure("; ".join(dimensions(launch.grid) for launch in profile.launches), "blocks")
    block_sizes = "; ".join(dimensions(launch.block) for launch in profile.launches)
    yield _figure(block_sizes, "threads in a block", "threads")
    yield _counter(profiled, f"{profile.requests:,}", "requests by warps", "requests")
    yield _counter(profiled, f"{profile.sectors:,}", "sectors moved", "sectors")
    yield _counter(profiled, f"{profile.global_efficiency:.0%}", "moved bytes used", "bytes used")
    yield _counter(profiled, f"{profile.bank_conflicts:,}", "bank conflicts", "bank conflicts")
    for scope in atomic_scopes:
        counts = profile.atomics.get(scope)
        requests, name = f"{counts.requests if counts else 0:,}", f"atomics on {scope} memory"
        yield _counter(profiled, requests, name, "atomic requests")
        turns = f"{counts.contention:.3g}" if counts else ""
        yield _figure(turns, f"threads on one {scope} address", "atomics")
    yield _figure(counted(profile.shared_bytes, "byte"), "shared memory in a block", "shared memory")
    registers = f"{profile.registers}, {profiled.register_source(profile.registers)}"
    yield _figure(registers, "registers in a thread", "registers")
    yield _figure(f"{profile.occupancy:.0%}", "occupancy")
    yield _figure(BOTTLENECKS[profile.bottleneck], "predicted bottleneck", "bottleneck")
    if misaligned := profiled.kernel.misaligned:
        yield _Figure(", ".join(sorted(misaligned)), "misaligned arrays", profiled.misalignment)


def comparison(kernels: Mapping[str, ProfiledKernel]) -> Page:
    """A table of figures, with a column for each kernel."""
    scopes = sorted({scope for profiled in kernels.values() for scope in profiled.profile.atomics})
    columns = [{figure.name: figure for figure in _column(one, scopes)} for one in kernels.values()]
    hovers = {name: figure.hover for column in columns for name, figure in column.items()}
    names = sorted(hovers, key=lambda name: not name.startswith("time"))
    header = ["", *kernels]
    rows = [[name, *(column[name].value if name in column else "" for column in columns)] for name in names]
    lines = aligned([header, *rows], text_column=0)
    html = markup.table(header, rows, hovers=[hovers[name] for name in names])
    if any(profiled.profile.is_sampled for profiled in kernels.values()):
        html, lines = html + paragraph(hover_text("sampled"), quiet=True), [*lines, hover_text("sampled")]
    return Page(html, "\n".join(lines))


def report(passed: sim.Report) -> str:
    first, *rest = repr(passed).splitlines()
    return paragraph("", lead=f"✓ {first}") + "".join(map(paragraph, rest))


def problem(error: Error, remark: str = "", context: int = 1) -> str:
    """An error as a box in the page. The lines that it blames show with `context` lines around them."""
    blamed = error_notes(error)
    language = "ptx" if " of the PTX: " in error.where else "cuda"
    what = f"⚠ Cannot {escape(error.step)} <b>{escape(error.culprit)}</b>: {escape(error.reason)}."
    parts = [
        f"<p>{what}</p>",
        *(paragraph(line, quiet=True) for line in f"At {error.where}".split("\n") if error.where),
        markup.listing(blamed.text, language, blamed.notes, context) if blamed and context else "",
        error.fix and paragraph(f"{error.fix}.", lead="Fix:"),
        remark and paragraph(remark, quiet=True),
    ]
    return f'<div class="wb-problem" role="alert">{"".join(parts)}</div>'
