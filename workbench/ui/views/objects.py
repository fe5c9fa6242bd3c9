"""The HTML of programs, code, schedules, kernels, passes, profiles, reports and faults as a cell's value."""

import inspect
from functools import singledispatch
from textwrap import dedent

from workbench import cost_model, sim
from workbench.api import HandwrittenCode, Program
from workbench.cost_model import summary
from workbench.cuda.handwritten import CompileError
from workbench.errors import Error
from workbench.runtime import HandwrittenKernel, Kernel, PtxKernel
from workbench.runtime.pass_history import PassHistory, PassStep
from workbench.schedule import BaseSchedule
from workbench.ui import markup
from workbench.ui.markup import escape, paragraph
from workbench.ui.profiled_kernel import language_of, misalignment
from workbench.ui.views import summaries
from workbench.ui.views.listings import loop_listing, pass_listing, schedule_notes
from workbench.wording import counted, dimensions, duration

_ERROR_CONTEXT = 8  # lines of source, on each side of one that is blamed


@singledispatch
def html_of(value: object) -> str:
    """The HTML of a `Displayed` object. Each kind of object registers its own function below."""
    return f"<pre>{escape(repr(value))}</pre>"


@html_of.register
def _program(program: Program) -> str:
    try:
        text = dedent(inspect.getsource(program.function))
    except (OSError, TypeError):  # it was not defined in a file or a cell
        signature = getattr(program, "signature", None) or inspect.signature(program.function)
        text = f"def {program.name}{signature}: ..."
    owner = getattr(program.function, "__self__", None)  # a module's layers say more than its `forward`
    layers = markup.code(repr(owner), "python") if hasattr(owner, "forward") else ""
    return paragraph(program.name, lead="Program") + layers + markup.python_source(text)


@html_of.register
def _schedule(schedule: BaseSchedule) -> str:
    heading = paragraph(f"of {schedule.graph.name}, {counted(len(schedule.steps), 'step')}", lead="Schedule")
    return heading + loop_listing(schedule)


@html_of.register
def _kernel(kernel: Kernel) -> str:
    device = f"{'a simulated' if kernel.target.simulated else 'the'} {kernel.target.name}"
    shapes = (f"grid {dimensions(grid)}, block {dimensions(block)}" for grid, block in kernel.launch_shapes)
    launches = "; then ".join(shapes)
    heading = paragraph(f"{kernel.name} for {device}: {launches}", lead="Kernel")
    if kernel.misaligned:
        heading += paragraph(misalignment(kernel.misaligned), quiet=True)
    if isinstance(kernel, HandwrittenKernel) and (kernel.shared or kernel.defines):
        heading += paragraph(kernel.build_call, quiet=True)
    if isinstance(kernel, PtxKernel):  # its errors and counters will go by line
        return heading + markup.listing(kernel.source, language_of(kernel), {})
    return heading + schedule_notes(kernel).html + markup.code(kernel.source, "cuda")


@html_of.register
def _code(code: HandwrittenCode) -> str:
    heading = paragraph(f"{code.name or ''} to .build(grid, block)", lead=code.language.upper())
    return heading + markup.listing(code.source, code.language, {})


@html_of.register(sim.Fault)
@html_of.register(CompileError)
def _error(error: Error) -> str:
    return summaries.problem(error, context=_ERROR_CONTEXT)


@html_of.register
def _pass(step: PassStep) -> str:
    return pass_listing(step).html


@html_of.register
def _passes(history: PassHistory) -> str:
    parts = [
        paragraph("Open one to see what it did.", lead=f"{counted(len(history) - 1, 'pass', 'passes')}.")
    ]
    for step in history:
        remark = step.notes[0] if step.notes else "" if step.changed else "no change"
        title = f'<b>{escape(step.name)}</b> <span class="wb-dim">{escape(remark)}</span>'
        parts.append(f"<details><summary>{title}</summary>{pass_listing(step).html}</details>")
    return "".join(parts)


@html_of.register
def _profile(profile: cost_model.Profile) -> str:
    facts = summary.facts(profile, duration)
    time, _ = facts.pop("time"), facts.pop("terms")
    terms = (f"{duration(ms)} for {words}" for words, ms in summary.worded_terms(profile))
    facts["predicted terms"] = "; ".join(terms)
    # Empty columns would push the last ones out of a narrow page.
    columns = zip(*summary.access_rows(profile.accesses))
    header, *rows = zip(*(column for column in columns if any(column[1:]) or not profile.accesses))
    notes, advice = list(profile.notes), profile.advise()
    if (more := len(profile.accesses) - len(rows)) > 0:
        notes.insert(0, f"{counted(more, 'more access', 'more accesses')} are in .frame.")
    return "".join(
        [
            paragraph(f"{profile.verdict} {advice.words}", lead=f"{time}."),
            advice.steps and f"<pre>{escape(advice.steps)}</pre>",
            markup.table([], facts.items(), text_columns=(0, 1)),
            markup.table(header, rows, text_columns=(1,)),
            paragraph(" ".join(notes), quiet=True),
        ]
    )


@html_of.register
def _report(report: sim.Report) -> str:
    return summaries.report(report)
