"""Search spaces: the configurations that a space function can give, or those that a table lists."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from workbench.errors import ArgumentError
from workbench.search.space.encoding import Codes, Encoding
from workbench.search.space.knobs import FEW_CHOICES, Knob, Space, SpacePoint, bad_knob, choosing, run_space
from workbench.search.space.labels import Label, Labels
from workbench.search.stopping.timeouts import PhaseTimeout, phase_timer_paused
from workbench.search.trials import COLUMNS

Choose = Callable[[Knob], Label]  # a chooser: it gives the label for each knob that a space asks for
RunPhase = Callable[[str, Callable[[], SpacePoint]], SpacePoint]  # runs work under a time limit
Pick = Callable[[Knob, Sequence[Label]], Label]  # chooses among labels that lead to something unseen
LabelsKey = frozenset[tuple[str, Label]]

GUESSES = 1500  # mutations of a few knobs of the fastest configurations, and as many of all knobs
LEADER_BIAS = 0.4  # the share of those that start from the fastest; it falls geometrically with the rank
ROWS_SCORED = 3000  # in a large table: the rows nearest the fastest ones, and as many random rows
_NOT_ASKED = "(not asked)"  # the label of an empty cell in a table


def key_of(labels: Labels) -> LabelsKey:
    return frozenset(labels.items())


class SearchSpace(Protocol):
    """A set of configurations, which remembers those that it has given."""

    encoding: Encoding

    @property
    def exhausted(self) -> bool:
        """Whether `run` has given every configuration."""

    def run(self, choose: Choose) -> SpacePoint:
        """The configuration that `choose` picks, which then counts as seen."""

    def choose_unseen(self, rng: np.random.Generator, pick: Pick | None = None) -> Choose:
        """A chooser that leads to an unseen configuration: a random one, or that which `pick` selects."""

    def guesses(self, leaders: Sequence[Labels], rng: np.random.Generator) -> Codes:
        """Configurations worth scoring, many near the fastest ones (`leaders`). Some may not exist."""

    def complete(self, guess: Labels) -> Labels | None:
        """Fill in a guess's missing knobs, without marking it seen. None if a choice is not offered."""


@dataclass
class _TreeNode:
    """A knob as reached by one series of earlier choices, with a branch for each choice tried."""

    knob: Knob | None = None
    branches: dict[Label, _TreeNode] = field(default_factory=dict)
    finished: set[Label] = field(default_factory=set)  # the branches that hold nothing unseen


class KnobSearchSpace:
    """The configurations of a space function: a tree, as knobs may depend on earlier ones."""

    def __init__(self, space: Space, base: Any, run_phase: RunPhase = lambda _, work: work()) -> None:
        self.space, self.base, self.run_phase = space, base, run_phase
        self._timeouts: dict[LabelsKey, PhaseTimeout] = {}  # by the choices before the space hung
        self._failed: SpacePoint | None = None  # the latest guess that failed, so that it is built once
        self.encoding = Encoding()
        self.exhausted = False
        self._root = _TreeNode()
        self._next_knobs: dict[tuple[Label, ...], Knob] = {}  # by the choices before them

    def run(self, choose: Choose) -> SpacePoint:
        return self.mark_seen(self.peek(choose))

    def peek(self, choose: Choose) -> SpacePoint:
        """Run the space without marking the configuration seen. A timeout becomes the point's error."""
        knobs: dict[str, Knob] = {}
        labels: Labels = {}
        is_abandoned = False

        def record_choice(knob: Knob) -> Label:
            if is_abandoned:
                raise SystemExit  # the search has gone on without this thread
            with phase_timer_paused():  # a sampler may fit its model when it is first asked
                knobs[knob.name], labels[knob.name] = knob, choose(knob)
            if self._timeouts and (known := self._timeouts.get(key_of(labels))):
                raise known
            if (failed := self._failed) and failed.error and failed.labels == labels:
                raise _FailsAgain  # building it may mean compiling it
            return labels[knob.name]

        try:
            return self.run_phase("the space", lambda: run_space(self.space, self.base, record_choice))
        except _FailsAgain:
            assert self._failed
            return self._failed
        except PhaseTimeout as timeout:
            chosen = dict(labels)  # the space's thread may still be adding to them
            self._timeouts[key_of(chosen)] = timeout
            return SpacePoint({name: knobs[name] for name in chosen}, chosen, error=timeout)
        finally:
            is_abandoned = True

    def mark_seen(self, point: SpacePoint) -> SpacePoint:
        """Add a configuration's path to the tree, and mark the branches that are now fully seen."""
        node, path = self._root, []
        for name, knob in point.knobs.items():
            if name in COLUMNS:
                reason = "the table of results has a column of that name"
                raise bad_knob(name, reason, "give the knob another name")
            if node.knob is None:
                node.knob = knob
                self.encoding.learn(name, knob.labels)
            elif (node.knob.name, node.knob.labels) != (name, knob.labels):
                reason = "the same earlier choices led to another knob, or other choices, before"
                raise bad_knob(name, reason, "let only knobs steer the space")
            self.encoding.refine(name, knob.labels, point.labels[name])
            path.append((node, knob, point.labels[name]))
            node = node.branches.setdefault(point.labels[name], _TreeNode())
        for node, knob, label in reversed(path):
            node.finished.add(label)
            if len(node.finished) < len(knob.labels):
                return point
        self.exhausted = True
        return point

    def choose_unseen(self, rng: np.random.Generator, pick: Pick | None = None) -> Choose:
        node = self._root

        def choose(knob: Knob) -> Label:
            nonlocal node
            labels = knob.labels
            if len(labels) > 2 * max(FEW_CHOICES, len(node.finished)):
                positions = rng.integers(len(labels), size=FEW_CHOICES)
                if pick is None:  # small sizes are few among all numbers, and often the only legal ones
                    positions[::2] = len(labels) ** rng.random(FEW_CHOICES // 2) - 1
                labels = [labels[position] for position in positions.tolist()]
            left = [label for label in labels if label not in node.finished] or labels
            label = pick(knob, left) if pick else left[int(rng.integers(len(left)))]
            node = node.branches.get(label, _TreeNode())
            return label

        return choose

    def guesses(self, leaders: Sequence[Labels], rng: np.random.Generator) -> Codes:
        # Each guess varies a known configuration, so that it names the knobs that such a one is asked for.
        known = self.encoding.encode(leaders)
        near = known[np.minimum(rng.geometric(LEADER_BIAS, GUESSES) - 1, len(known) - 1)]
        far = known[rng.integers(len(known), size=GUESSES)]
        templates = np.vstack([near, far])
        asked = templates > 0
        changes = np.concatenate([rng.choice([1, 2, 3], GUESSES), np.full(GUESSES, known.shape[1])])
        order = np.where(asked, rng.random(templates.shape), 2).argsort(axis=1).argsort(axis=1)
        changed = asked & (order < changes[:, None])
        rows = np.where(changed, self.encoding.mutated(templates, rng), templates).astype(np.int32)
        return rows[list({row.tobytes(): position for position, row in enumerate(rows)}.values())]

    def complete(self, guess: Labels) -> Labels | None:
        path: list[Label] = []

        def choose(knob: Knob) -> Label:
            self._next_knobs[tuple(path)] = knob
            if knob.name in guess and guess[knob.name] not in knob.by_label:
                raise _RuledOut
            path.append(guess[knob.name] if knob.name in guess else knob.find(knob.default))
            return path[-1]

        try:
            while known := self._next_knobs.get(tuple(path)):  # what earlier runs showed may spare this one
                choose(known)
            path.clear()
            point = self.peek(choose)
        except _RuledOut:
            return None
        if point.error:
            self._failed = point
            return guess  # trying it puts on record that it is illegal, or slow
        for name, label in point.labels.items():
            self.encoding.learn(name, [label])
        return point.labels


class _FailsAgain(BaseException):
    """Aborts a run of a space that has chosen the knobs of its last failure."""


class _RuledOut(BaseException):
    """Aborts a run of a space. As a BaseException, it passes through the user's `except Exception`."""


class TableSearchSpace:
    """A list of configurations. Any other combination of their values is illegal."""

    def __init__(self, choices: Mapping[str, Knob], configs: Sequence[Labels]) -> None:
        self.configs = configs
        self.encoding = Encoding()
        self._knobs: dict[str, Knob] = {}
        for name, knob in choices.items():
            labels = tuple(dict.fromkeys(config[name] for config in configs if name in config))
            self.encoding.learn(name, labels)
            blank = (_NOT_ASKED,) * any(name not in config for config in configs)
            self._knobs[name] = knob.narrowed(labels + blank, (blank or labels)[0])
        self._codes = self.encoding.encode(configs)
        self._features = self.encoding.features(self._codes).astype(np.float32)
        self._positions = {key_of(config): position for position, config in enumerate(configs)}
        self._unseen = np.ones(len(configs), bool)

    @property
    def exhausted(self) -> bool:
        return not self._unseen.any()

    def run(self, choose: Choose) -> SpacePoint:
        chosen = {name: choose(knob) for name, knob in self._knobs.items()}
        labels = {name: label for name, label in chosen.items() if label != _NOT_ASKED}
        knobs = {name: self._knobs[name] for name in labels}
        if (position := self._positions.get(key_of(labels))) is None:
            return SpacePoint(knobs, labels, error=ArgumentError("replay", "it", "the table has no such row"))
        self._unseen[position] = False
        return SpacePoint(knobs, labels)

    def choose_unseen(self, rng: np.random.Generator, pick: Pick | None = None) -> Choose:
        left = np.flatnonzero(self._unseen)
        if pick is None:
            return choosing(self.configs[rng.choice(left)])

        def choose(knob: Knob) -> Label:
            nonlocal left
            known = self.encoding.codes[knob.name]
            codes = self._codes[left, list(self.encoding.codes).index(knob.name)]
            present = set(codes.tolist())
            offered = [label for label in knob.labels if known.get(label, 0) in present]
            label = pick(knob, offered or knob.labels)
            left = left[codes == known.get(label, 0)]
            return label

        return choose

    def guesses(self, leaders: Sequence[Labels], rng: np.random.Generator) -> Codes:
        from scipy.spatial.distance import cdist

        left = np.flatnonzero(self._unseen)
        if len(left) > 2 * ROWS_SCORED:
            anchors = self.encoding.features_of(leaders[:3])
            distance = cdist(anchors, self._features[left], "cityblock").min(axis=0)
            near = left[np.argpartition(distance, ROWS_SCORED)[:ROWS_SCORED]]
            left = np.union1d(near, rng.choice(left, ROWS_SCORED, replace=False))
        return self._codes[left]

    def complete(self, guess: Labels) -> Labels | None:
        return guess  # its guesses are all rows
