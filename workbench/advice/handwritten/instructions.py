"""Finds instructions that need not run: under divergent branches, in double precision, and to divide."""

import re
from collections import defaultdict
from collections.abc import Iterator

from workbench.advice.handwritten.evidence import Evidence
from workbench.advice.handwritten.what_if import Remedy, times, with_instructions, work_with
from workbench.cost_model.time_model import time_ms
from workbench.ptx.syntax import Immediate
from workbench.sim.ptx.steps import PtxStep
from workbench.wording import counted

_DOUBLE_LITERAL = r"(?<![\w.])(?:(?:\d+\.\d*|\.\d+)(?:[eE][-+]?\d+)?|\d+[eE][-+]?\d+)(?![\w.])"


def _depends_on_data(evidence: Evidence, branch: PtxStep) -> bool:
    one = branch.instruction
    flow = evidence.function_of(one).flow
    return any(source in evidence.sample.sliced.addressing for source in flow.slice(flow.reads[one]))


def divergence(evidence: Evidence) -> Iterator[Remedy]:
    """The branch under which most runs would be saved if the threads on each side filled whole warps.

    A guard such as `t < s` leaves its threads side by side already, and so saves none.
    """
    sample, blocks = evidence.sample, evidence.program.blocks
    if not any(sample.split_warps.values()) or evidence.uses_warps:
        return
    shares = {
        branch: {n: spare / evidence.block.runs[n] for n, spare in spares.items() if n in sample.warps}
        for branch, spares in evidence.block.spare_runs.items()
        # Maths functions have branches too, and the first block may be the only one that diverges.
        if evidence.is_written(branch, r"\b(if|switch)\b") and evidence.is_own(branch.instruction)
        if sample.split_warps.get(branch, 0) > 0.25 * evidence.runs.get(branch.instruction, 0)
        if not (sample.invented and _depends_on_data(evidence, branch))
    }
    saved: dict[int, float] = defaultdict(float)  # by site, since unrolling makes several branches of one
    for branch, spares in shares.items():
        saved[branch.site] += sum(
            sample.warps[n] * share * len(blocks[n].steps) for n, share in spares.items()
        )
    if not saved:
        return
    site = max(saved, key=saved.__getitem__)
    branches = [branch for branch in shares if branch.site == site]
    kept = {n: 1 - share for branch in branches for n, share in shares[branch].items()}
    steps = {step: share for n, share in kept.items() for step in blocks[n].steps}
    counts = {
        a: times(evidence.counts[a], steps[a.step]) for a in evidence.accesses("shared") if a.step in steps
    }
    time = time_ms(work_with(evidence, counts, {n: sample.warps[n] * share for n, share in kept.items()}))
    split = sum(sample.split_warps[one] for one in branches) / sum(
        evidence.runs[b.instruction] for b in branches
    )
    seen = f"the condition on {evidence.where(branches[0])} splits {split:.0%} of the warps that meet it"
    seen += ", so they run its code with many threads idle"
    if _depends_on_data(evidence, branches[0]):
        change = "Sort or group the data, so that the threads of a warp take the same side"
    else:
        change = (
            "Give the work of each side to neighbouring threads, as with `if (threadIdx.x < count)`, and "
        )
        change += "compute the element's index from there"
    yield Remedy("divergence", evidence.line(branches[0]), seen, change, time, is_bound=True)


def double_precision(evidence: Evidence) -> Iterator[Remedy]:
    """Floats that a literal widens, in a kernel that has no doubles of its own."""
    doubles = [one for one in evidence.runs if "f64" in one.modifiers]
    if not doubles or any(
        one.name in ("ld", "st", "atom", "red") and evidence.is_own(one) for one in doubles
    ):
        return
    texts = evidence.program.lines.lines
    used = [place for one in evidence.steps for place in one.origin if place[0] in texts]
    for file, lines in texts.items():
        numbers = [line for name, line in used if name == file]
        if numbers and re.search(
            r"(?m)^[^/\n]*\bdouble\b", "\n".join(lines[min(numbers) - 1 : max(numbers)])
        ):
            return
    macros = re.findall(rf"#\s*define\s+(\w+)\s.*{_DOUBLE_LITERAL}", evidence.program.lines.all_text)
    culprit = re.compile(
        "|".join([_DOUBLE_LITERAL, r"\bM_[A-Z0-9_]+\b", *(rf"\b{name}\b" for name in macros)])
    )
    for one in sorted(doubles, key=evidence.runs.__getitem__, reverse=True):
        step = evidence.steps[one]
        if (
            one.name == "cvt"
            and one.modifiers[-2] == "f64"
            and (found := culprit.search(evidence.code(step)))
        ):
            cost, rates = evidence.cost(doubles), evidence.launch.target.rates
            work = with_instructions(evidence.work, **times(cost, -1))
            time = time_ms(with_instructions(work, float32=cost.get("float64", 0)))
            seen = (
                f"the constant {found[0]} on {evidence.where(step)} is a double, so the arithmetic around it "
                f"is in double precision, which the {evidence.launch.target.name} runs at "
                f"1/{rates.float32 // rates.float64} of the rate of float"
            )
            fixed = f"{found[0]}f" if re.fullmatch(_DOUBLE_LITERAL, found[0]) else f"(float){found[0]}"
            change = f"If float is precise enough, write {fixed}, and likewise every other constant"
            yield Remedy("double", evidence.line(step), seen, change, time)
            return


def integer_division(evidence: Evidence) -> Iterator[Remedy]:
    divisions = [
        one
        for one in evidence.runs
        if one.name in ("div", "rem") and one.modifiers[-1][0] in "su" and evidence.is_own(one)
        if not isinstance(one.operands[-1], Immediate)
        # The compiler divides too, to count the iterations of a loop.
        if evidence.is_written(evidence.steps[one], r"[/%](?![*/]|=?\s*\d)")
    ]
    if not divisions:
        return
    worst = max(divisions, key=evidence.runs.__getitem__)
    step, each = evidence.steps[worst], round(sum(evidence.figures.costs[worst].values()))
    seen = f"{evidence.where(step)} divides integers by a variable, at about {each} instructions each time"
    if others := {evidence.steps[one].site for one in divisions} - {step.site}:
        seen += f", and so {'do' if len(others) > 1 else 'does'} {counted(len(others), 'other line')}"
    change = (
        "Make the divisor a compile-time constant, use & and >> if it is a power of two, "
        "or arrange the indices so that they need no / or %"
    )
    time = time_ms(with_instructions(evidence.work, **times(evidence.cost(divisions), -1)))
    yield Remedy("division", evidence.line(step), seen, change, time, is_bound=True)
