"""A function's basic blocks and loops.

Blocks are numbered so that running the lowest first makes diverged threads meet again as early as they can:
each block comes after all that lead to it, and what follows a loop comes after the whole loop.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from math import inf

from workbench.ptx.syntax import Identifier, Instruction, PtxFunction, unreadable

JUMPS = frozenset({"bra", "brx"})
ENDINGS = frozenset({"ret", "exit", "trap"})


@dataclass(eq=False)
class BasicBlock:
    """Instructions that run one after another. Only the last may jump, return, call or wait."""

    instructions: list[Instruction]
    number: int = 0
    targets: list[BasicBlock] = field(default_factory=list)  # where its last instruction may jump
    next: BasicBlock | None = None  # where threads go that neither jump nor end
    loops: list[PtxLoop] = field(default_factory=list)  # those that it is in, outermost first

    @property
    def successors(self) -> list[BasicBlock]:
        return [*self.targets, self.next] if self.next else self.targets


@dataclass(eq=False)
class PtxLoop:
    """A cycle of blocks. Every way back to its `header` leads through its `latch`, an added empty block."""

    header: BasicBlock
    latch: BasicBlock
    blocks: set[BasicBlock]

    @property
    def instructions(self) -> list[Instruction]:
        ordered = sorted(self.blocks, key=lambda block: block.number)
        return [instruction for block in ordered for instruction in block.instructions]

    @property
    def exits(self) -> list[Instruction]:
        """The instructions by which threads may leave it."""
        return [
            block.instructions[-1]
            for block in sorted(self.blocks, key=lambda block: block.number)
            if block.instructions
            and (block.instructions[-1].name in ENDINGS or not self.blocks.issuperset(block.successors))
        ]

    @property
    def jumps_back(self) -> list[Instruction]:
        """The last instructions of the blocks that lead to its latch."""
        leading = (block for block in self.blocks if self.latch in block.successors)
        return [block.instructions[-1] for block in leading if block.instructions]


def basic_blocks(function: PtxFunction, waits: Callable[[Instruction], bool]) -> list[BasicBlock]:
    """The reachable blocks, in order of number. A block also ends at an instruction that `waits`."""
    blocks = _split(function, waits)
    postorder, descendants, back_edges = _depth_first(blocks)
    rank: dict[BasicBlock, float] = {block: -position for position, block in enumerate(postorder)}
    predecessors = defaultdict(list)
    for block in postorder:
        for successor in block.successors:
            predecessors[successor].append(block)
    for header in sorted(back_edges, key=rank.__getitem__):
        members, unvisited = {header}, list(back_edges[header])
        while unvisited:
            if (block := unvisited.pop()) not in members and -rank[block] in descendants[header]:
                members.add(block)
                unvisited += predecessors[block]
        latch = BasicBlock([], next=header, loops=list(header.loops))
        loop, rank[latch] = PtxLoop(header, latch, members | {latch}), inf
        for outer in header.loops:
            outer.blocks.add(latch)
        for block in loop.blocks:
            block.loops.append(loop)
        for block in back_edges[header]:
            block.targets = [latch if target is header else target for target in block.targets]
            block.next = latch if block.next is header else block.next
    ordered = sorted(rank, key=lambda block: [*(rank[loop.header] for loop in block.loops), rank[block]])
    for number, block in enumerate(ordered):
        block.number = number
    return ordered


def _split(function: PtxFunction, waits: Callable[[Instruction], bool]) -> list[BasicBlock]:
    """The blocks in the order of the text, after an empty one, so that no loop begins at the entry."""
    last_line = function.instructions[-1].line if function.instructions else 1
    code = [*function.instructions, Instruction("ret", "ret", (), (), None, last_line, ())]

    def targets(instruction: Instruction) -> Iterator[int]:
        label = instruction.operands[-1] if instruction.operands else None
        name = label.name if isinstance(label, Identifier) else ""
        for target in function.branch_tables.get(name, [name]):
            if target not in function.labels:
                raise unreadable(instruction.line, f"it jumps to the label {target!r}, which is not there")
            yield function.labels[target]

    starts = {0, len(code)}
    for index, instruction in enumerate(code):
        if instruction.name in JUMPS:
            starts.update(targets(instruction), [index + 1])
        elif instruction.name in ENDINGS or instruction.name == "call" or waits(instruction):
            starts.add(index + 1)
    bounds = sorted(starts)
    blocks = {start: BasicBlock(code[start:stop], start) for start, stop in pairwise(bounds)}
    for start, block in blocks.items():
        last = block.instructions[-1]
        if last.name in JUMPS:
            block.targets = [blocks[target] for target in targets(last)]
        if last.guard or last.name not in JUMPS | ENDINGS:
            block.next = blocks[start + len(block.instructions)]
    return [BasicBlock([], next=blocks[0]), *blocks.values()]


def _depth_first(
    blocks: list[BasicBlock],
) -> tuple[list[BasicBlock], dict[BasicBlock, range], dict[BasicBlock, list[BasicBlock]]]:
    """The postorder, the positions in it of each block's descendants, and the sources of back edges."""

    def later_first(block: BasicBlock) -> Iterator[BasicBlock]:
        return iter(sorted(block.successors, key=lambda successor: -successor.number))

    postorder: list[BasicBlock] = []
    descendants, back_edges = {}, defaultdict(list)
    entered, stack = {blocks[0]: 0}, [(blocks[0], later_first(blocks[0]))]
    while stack:
        block, successors = stack[-1]
        if (successor := next(successors, None)) is None:
            postorder.append(stack.pop()[0])
            descendants[block] = range(entered[block], len(postorder))
        elif successor not in entered:
            entered[successor] = len(postorder)
            stack.append((successor, later_first(successor)))
        elif successor not in descendants:
            back_edges[successor].append(block)
    return postorder, descendants, back_edges
