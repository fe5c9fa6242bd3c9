"""What must hold of every verdict and all advice, and kernels of many kinds to hold it to."""

import re
from dataclasses import dataclass, field, replace
from math import prod
from random import Random

import workbench as wb
from tests.auto.programs import UNSEEN
from tests.support.random_programs import random_program
from tests.support.random_schedules import Chain
from workbench.auto import default_schedule, derive
from workbench.cost_model import BOTTLENECKS
from workbench.frontend import Spec
from workbench.kernels import HAND_SCHEDULED
from workbench.runtime.layout_choice import with_layouts
from workbench.targets import SIMULATED

TARGETS = ["sim:h100", "sim:h100", "sim:a100", "sim:rtx4090", "sim:t4"]
NOTHING_LEFT = re.compile("little is left|costs little|no schedule helps", re.IGNORECASE)
COMPILERS_NAMES = re.compile(r"\w_(shared|local|lanes|once|parts|of_warps|fragment)\b")


@dataclass
class Case:
    label: str
    args: tuple
    schedule: wb.Schedule
    target: str
    options: dict = field(default_factory=dict)  # of the build

    def predict(self, schedule=None, args=None):
        return (schedule or self.schedule).build(self.target, **self.options).predict(*(args or self.args))


def followed(case, advice):
    """The schedule that a user gets by editing its text as the advice says."""
    text = "".join(f".{step}" for step in case.schedule.steps)
    for line in advice.splitlines()[1:]:
        if whole := re.fullmatch(r"Replace all steps with (.*)", line):
            text = whole[1]
        elif last := re.fullmatch(r"Add (.*)", line):
            text += last[1]
        else:
            verb, old, new = re.fullmatch(
                r"(Replace|Remove|Before) (.*?)(?: (?:with|add) (.*))?", line
            ).groups("")
            assert text.count(old) == 1, f"{old} is not in one place"
            text = text.replace(old, new + old * (verb == "Before"))
    return eval("s" + text, {"s": type(case.schedule)(case.schedule.graph)})


def check_verdict(profile):
    """Hold what the verdict says to the profile's public figures."""
    verdict, launches, rows = profile.verdict, profile.launches, profile.accesses
    assert f"bottleneck at {BOTTLENECKS[profile.bottleneck]}:" in verdict or not launches

    def number(text):
        return float(text.replace(",", ""))

    def is_at(row, kind, line):
        return (row.kind, row.line) == (kind, int(line))

    def is_about_once(launch):
        work = launch.work
        return min(work.dram_reads + work.dram_writes, work.l2_reads + work.l2_writes) <= 1.3 * launch.bytes

    claims = {
        r"([\d,]+) blocks? cannot fill (\d+)": lambda blocks, count: (
            number(blocks) < int(count) == profile.target.multiprocessors
            and any(prod(each.grid) == number(blocks) for each in launches)
        ),
        r"a block of (\d+) thread": lambda n: any(prod(each.block) == int(n) <= 16 for each in launches),
        r"(load|store) \w+ \S+ on line (\d+) uses (\d+%)": lambda kind, line, share: any(
            is_at(row, kind, line) and f"{row.efficiency:.0%}" == share and row.efficiency < 0.75
            for row in rows
        ),
        r"(load|store) \w+ \S+ on line (\d+) has": lambda kind, line: any(
            is_at(row, kind, line) and row.joined_conflicts for row in rows
        ),
        r"each byte about once": lambda: any(map(is_about_once, launches)),
        r"spills ([\d,]+)": lambda size: any(each.spill_bytes == number(size) for each in launches),
        r"at (\d+%) occupancy": lambda share: any(f"{each.occupancy:.0%}" == share for each in launches),
        r"of one wave": lambda: min(each.waves for each in launches) < 1,
        r"(\w+) starts? off": lambda name: name in profile.misaligned,
        r"do not run on the tensor cores": lambda: profile.target.capability >= 80,
        r"takes (\d+)% of the time": lambda share: (
            abs(100 * profile.terms["launch"] / profile.predicted_ms - int(share)) <= 0.5
        ),
    }
    for pattern, holds in claims.items():
        for found in re.finditer(pattern, verdict):
            assert holds(*found.groups()), f"{found[0]!r} is false in: {verdict}"


def check_advice(case, profile):
    """Assert the property, and say which kind of advice it was."""
    advice, limit, time = profile.advice, profile.limit_ms, profile.predicted_ms
    words, promised = advice.splitlines()[0], profile.advise().predicted_ms
    check_verdict(profile)
    assert not NOTHING_LEFT.search(profile.verdict)
    known = {name for step in case.schedule.steps for name in re.findall(r"\w+", str(step))}
    for text in (profile.verdict, words):
        assert not COMPILERS_NAMES.search(" ".join(set(re.findall(r"\w+", text)) - known)), text
    plain = with_layouts(wb.Schedule(case.schedule.graph), case.schedule.state.layouts)
    others = [default_schedule(plain, profile.target)]
    if profile.suggestion is not None:
        others.append(followed(case, advice))
        assert others[-1].to_python() == profile.suggestion.to_python()
        assert case.predict(others[-1]).predicted_ms == promised < time
        names = {
            *known,
            *profile.tensors,
            *(n for loop in case.schedule.loops for n in (loop.name, loop.label)),
        }
        assert {name.rpartition(".")[2] for name in re.findall(r"'([^']+)'", words)} <= names, words
    elif promised:
        aligned = [replace(each, offset=0) if isinstance(each, Spec) else each for each in case.args]
        assert words.startswith("Align") and case.predict(args=aligned).predicted_ms == promised < time
    if NOTHING_LEFT.search(advice):
        assert time <= 1.15 * limit
    # The limit is one: no schedule gets far below it.
    for other in map(case.predict, others):
        assert other.predicted_ms >= 0.95 * limit, f"{other.predicted_ms} ms is below the limit of {limit} ms"
    if time < 0.95 * limit:
        return "below the limit"
    if promised:
        return "align" if profile.suggestion is None else "default" if "auto_schedule" in words else "edit"
    return "near the limit" if NOTHING_LEFT.search(advice) else "nothing found"


def _scaled(random, args):
    """The same arguments with every long dimension some times longer."""
    factor = random.choice([1, 2, 8, 16])
    return tuple(
        wb.spec(tuple(n * factor if n >= 32 else n for n in each.shape), each.dtype.name)
        if isinstance(each, Spec)
        else each
        for each in args
    )


def _careless(random, schedule):
    """Any loop of each tensor across the threads, and any other across the blocks."""
    for tensor in dict.fromkeys(loop.tensor for loop in schedule.loops):
        loops = [loop.name for loop in schedule.loops if loop.tensor == tensor and not loop.is_reduction]
        if loops:
            random.shuffle(loops)
            schedule = schedule.split(loops[0], random.choice([4, 32, 128, 1024]), into=("block", "thread"))
            schedule = schedule.bind(f"{tensor}.block", "blockIdx.x").bind(f"{tensor}.thread", "threadIdx.x")
            if loops[1:] and random.random() < 0.7:
                schedule = schedule.bind(loops[1], "blockIdx.y")
    return schedule


def random_case(seed):
    """A program, sizes, a schedule and a target. It raises a wb.Error if they do not fit together."""
    random = Random(seed)
    target, kinds = random.choice(TARGETS), ["plain", "default", "derived", "derived", "careless", "careless"]
    source = random.choice(["gallery", "gallery", "unseen", "unseen", "random"])
    if source == "gallery":
        name, entry = random.choice(list(HAND_SCHEDULED.items()))
        program, args = entry.program, entry.arguments(random.choice(list(entry.sizes)))
        kinds += ["written"] * 2
    elif source == "unseen":
        name, (program, args, _) = random.choice(list(UNSEEN.items()))
        args = _scaled(random, args)
    else:
        name, sample = "random", random_program(random)
        program, args, kinds = sample.program, tuple(sample.arrays), [*kinds, *["chain"] * 4]
    schedule = program.schedule(*(sample.specs if source == "random" else args))
    match kind := random.choice(kinds):
        case "written":
            schedule = entry.schedule(schedule)
        case "careless":
            schedule = _careless(random, schedule)
        case "chain":
            (chain := Chain(random, sample, SIMULATED[target])).grow()
            schedule = chain.schedule
        case "default" | "derived":
            space = derive(schedule.graph, SIMULATED[target])
            schedule = space(
                schedule, lambda _, choices, usual: usual if kind == "default" else random.choice(choices)
            )
    if source != "random" and random.random() < 0.1:
        args = tuple(replace(each, offset=1) if isinstance(each, Spec) else each for each in args)
    return Case(f"{name}, {kind}, {target}, {args if source != 'random' else ''}", args, schedule, target)
