"""Random functions of NumPy arrays, made as Python text so that a failing one can be run by itself."""

import linecache
from contextlib import suppress
from dataclasses import dataclass, replace
from random import Random

import sympy

import workbench as wb
from tests.support import array_layers, array_steps
from tests.support.array_drafts import GLOBALS, Draft, Unsuitable, variable

MOST_STEPS = 12


@dataclass
class Case:
    """A function and its arguments. With two `runs`, one kernel serves two sets of sizes."""

    inputs: list
    scalars: dict  # the source of each
    steps: list
    outputs: list
    unnamed: set  # the steps that are written inside their reader, where they have only one
    runs: int
    halves: list  # the 16-bit float types that NumPy computes in

    def __post_init__(self):
        def is_used(name):
            return name in self.outputs or any(step.uses(name) for step in self.steps)

        self.inputs = [given for given in self.inputs if is_used(given.name)]
        self.scalars = {name: code for name, code in self.scalars.items() if is_used(name)}

    @property
    def text(self):
        steps = [replace(step) for step in self.steps]
        for step in list(steps):
            later = steps[next(n for n, other in enumerate(steps) if other is step) + 1 :]
            readers = [other for other in later for _ in range(other.uses(step.name))]
            is_free = step.name not in self.outputs and all(other.kind != "write" for other in [step, *later])
            if step.name in self.unnamed and len(readers) == 1 and is_free:
                readers[0].code = variable(step.name).sub(f"({step.code})", readers[0].code)
                steps.remove(step)
        header = f"def program({', '.join([*(given.name for given in self.inputs), *self.scalars])}):"
        return "\n    ".join([header, *map(str, steps), f"return {', '.join(self.outputs)}"]) + "\n"

    def function(self):
        scope, text = dict(GLOBALS), self.text
        linecache.cache["<case>"] = (len(text), None, text.splitlines(True), "<case>")  # for errors to quote
        exec(compile(text, "<case>", "exec"), scope)
        return scope["program"]

    def arguments(self, run):
        return [given.array(run) for given in self.inputs] + [eval(x, GLOBALS) for x in self.scalars.values()]

    def specs(self):
        """What to build the kernel for: the arguments, with a symbol for each dimension that varies."""
        specs, symbols = self.arguments(0), {}
        for place, given in enumerate(self.inputs):
            if varying := [n for n in given.dims if len(set(n)) > 1]:
                for n in varying:
                    symbols.setdefault(n, sympy.Symbol(f"n{len(symbols)}"))
                specs[place] = wb.spec([symbols.get(n, n[0]) for n in given.dims], given.dtype)
        return specs

    def smaller(self):
        """The case with one output less, with an earlier one, or without a step that no other needs."""
        if len(self.outputs) > 1:
            yield from (replace(self, outputs=[name]) for name in self.outputs)
        for count, step in enumerate(self.steps[:-1], 1):
            yield replace(self, steps=self.steps[:count], outputs=[step.name])
        for place, step in enumerate(self.steps):
            rest = self.steps[:place] + self.steps[place + 1 :]
            is_needed = step.name in self.outputs or any(other.uses(step.name) for other in rest)
            if step.kind == "write" or not is_needed:
                yield replace(self, steps=rest)

    def __str__(self):
        """A script that repeats the case, from the root of a clone."""
        return "\n".join(
            [
                "from tests.support.array_drafts import Input, Step",
                "from tests.support.numpy_comparison import compare_with_numpy",
                "from tests.support.random_arrays import Case\n",
                *(f"# {line}" for line in self.text.splitlines()),
                *(
                    f"# {x.name}: {x.dtype} {[x.array(run).shape for run in range(self.runs)]}"
                    for x in self.inputs
                ),
                f"case = {replace(self, unnamed=sorted(self.unnamed))!r}",
                "compare_with_numpy(case)",
            ]
        )


def _grow(draft, operations, count):
    """Add at least this many steps, each from one of the operations."""
    goal = min(len(draft.steps) + count, MOST_STEPS)
    for _ in range(20 * count):
        if len(draft.steps) >= goal or draft.is_refused:
            return
        before = len(draft.steps), len(draft.held)
        try:
            draft.pick(*operations)(draft, draft.value())
        except Unsuitable:
            if not draft.is_refused and all(step.kind != "write" for step in draft.steps[before[0] :]):
                del draft.steps[before[0] :], draft.held[before[1] :]


def _draft(random):
    is_large = random.random() < 0.3
    draft = Draft(random, runs=2 if random.random() < 0.2 else 1, is_large=is_large)
    draft.held.append(array_layers.first_input(draft) if is_large else draft.new_input())
    if is_large:
        draft.usual_type = draft.usual_type or draft.pick(None, draft.inputs[0].dtype)
        around = [*[array_layers.decorate] * 150, *array_steps.OPERATIONS]
        for _ in range(draft.pick(1, 1, 2, 2, 3)):
            _grow(draft, around, draft.pick(0, 0, 1, 2))
            _grow(
                draft, array_layers.LAYERS + [array_layers.convolution] * 12 * (draft.held[-1].ndim == 4), 1
            )
        _grow(draft, around, draft.pick(0, 1, 1, 2))
    elif draft.chance(0.1):
        _grow(draft, [*array_steps.VIEWS, array_steps.unary], random.randint(1, 6))
    else:
        _grow(draft, array_steps.OPERATIONS, draft.pick(1, 2, 2, 3, 3, 4, 5, 6, 8, 11))
        if draft.chance(0.12):
            draft.is_careless = True
            _grow(draft, array_steps.OPERATIONS, 1)
    return draft


def random_case(seed):
    random = Random(seed)
    while True:
        with suppress(Unsuitable):
            draft = _draft(random)
            if 1 <= len(draft.steps) <= MOST_STEPS:
                break
    names = list(dict.fromkeys(step.name for step in draft.steps))
    unread = [name for name in names if not any(step.uses(name) for step in draft.steps)]
    others = [name for name in names if draft.chance(0.8 if name in unread else 0.1)]
    outputs = list(dict.fromkeys([draft.steps[-1].name, *others]))[:4]
    random.shuffle(outputs)
    share = draft.pick(0, 0.5, 1)
    unnamed = {name for name in names if draft.chance(share)}
    used = [x for x in draft.inputs if any(step.uses(x.name) for step in draft.steps)]
    halves = sorted({str(x.dtype) for x in [*used, *draft.held]} & {"float16", "bfloat16"})
    return Case(draft.inputs, draft.scalars, draft.steps, outputs, unnamed, draft.runs, halves)
