"""Runs the threads of a group of blocks, a basic block at a time.

Of the paths that are ready, the one earliest in the code runs first, so that threads reconverge. A path is
not ready while it waits at a barrier or a warp instruction, or sleeps in a loop that waits for memory to
change. So any thread can wait for any other, as on a GPU with independent thread scheduling.
"""

from collections.abc import Iterable
from functools import reduce

import numpy as np

from workbench.errors import KernelError
from workbench.ptx.syntax import OperandList
from workbench.sim.lanes import Mask, Tracked, Value, both, either, of_active
from workbench.sim.ptx.group_state import GroupState
from workbench.sim.ptx.instructions.builtins import BUILTINS
from workbench.sim.ptx.instructions.special_registers import special_registers
from workbench.sim.ptx.loops import LoopSummary, LoopVerdict, LoopWatch
from workbench.sim.ptx.paths import Position, RegisterFile, ThreadPath, result_poison
from workbench.sim.ptx.program import DecodedBlock, DecodedFunction, PtxProgram
from workbench.sim.ptx.steps import PtxStep
from workbench.sim.ptx.values import ADDRESS, BOOL, lanes
from workbench.sim.ptx.waiting import Freed, Waiter, WaitingRoom
from workbench.sim.sanitizer.faults import Fault
from workbench.sim.sanitizer.memory import UndefinedValue

MOST_OPEN_CALLS = 512
_ZERO = lanes(0, BOOL)
_DIVISION_BY_ZERO = UndefinedValue("division by zero", "an integer is divided by zero, which gives no value")


class Scheduler:
    """The threads of one group of blocks, from their start to their end."""

    def __init__(self, program: PtxProgram, state: GroupState) -> None:
        self.program, self.state, self.blocks = program, state, program.blocks
        self.specials, self.room = special_registers(state), WaitingRoom(state)
        self.ready: dict[Position, ThreadPath] = {}
        self.yielded: list[ThreadPath] = []
        self.stuck: list[tuple[ThreadPath, LoopSummary]] = []
        self.stuck_at = self.signals_seen = 0  # the counts of changes and signals when a path first got stuck
        self.watches: dict[Position, LoopWatch] = {}  # by the position of the loop's latch
        self.compared: dict[PtxStep, tuple[Value, Value, Mask]] = {}
        state.returned = None if program.returns is None else False
        kernel = program.functions[program.kernel.name]
        self._make_ready(ThreadPath((kernel.entry,), True, self._entry_registers(kernel, 0, {})))

    @property
    def is_finished(self) -> bool:
        return self.state.alive is False

    @property
    def can_go_on(self) -> bool:
        """Whether `resume` could do anything new."""
        return bool(
            self.ready or self.yielded or (self.stuck and self.stuck_at != self.state.progress.changes)
        )

    def resume(self) -> None:
        """Run until every thread has ended, waits or sleeps. It raises if no other block could free them."""
        progress = self.state.progress
        for path in self.yielded:
            self._make_ready(path)
        self.yielded = []
        if self.stuck_at != progress.changes:
            self._wake()
        while self.ready:
            progress.budget -= 1
            if progress.budget < 0:
                raise KernelError("simulate", repr(self.program.name), "it has used up its budget of steps")
            self.run_block(self.ready.pop(min(self.ready)))
            if self.stuck and self.signals_seen != progress.signals:
                self._wake()
        if not (self.is_finished or self.can_go_on or any(loop.reads_memory for _, loop in self.stuck)):
            raise self.deadlock()

    def deadlock(self, unstarted: int = 0) -> Fault:
        """The fault of a group that nothing can free. `unstarted` blocks found no room on the GPU."""
        asleep = reduce(either, (path.mask for path, _ in self.stuck), False)
        if asleep is False or self.room.has_split_warpgroup(asleep):
            return self.room.deadlock()
        if fault := self.state.barriers.stalled(asleep):
            return fault
        path, loop = min(self.stuck, key=lambda stuck: (stuck[1].reads_memory, stuck[0].position))
        why, case = "repeats this loop for ever", ""
        if loop.polls and unstarted:
            room = (
                f"the {self.state.launch.target.name} holds {self.state.launch.most_running:,} blocks at once"
            )
            why, case = f"waits in this loop, but {room}, so {unstarted:,} more can never start", "for blocks"
        elif loop.polls:
            why, case = "waits in this loop for a change that no thread makes", "waiting"
        return self._never_finishes(path, loop, why, case)

    def run_block(self, path: ThreadPath) -> None:
        """Run a path's current block, and send its threads on."""
        block, registers = self.blocks[path.position[-1]], path.registers
        values, poison = registers.values, registers.poison
        for step in block.steps:
            compute = step.semantics.compute
            if (
                compute is None
                or poison
                or step.instruction.guard
                or step.decides_loop
                or step.divides
                or step.watch
            ):
                self.run_step(step, registers, path.mask)
            elif len(step.results) == 1:
                values[step.results[0]] = compute(*registers.sources(step))
            else:
                values.update(zip(step.results, compute(*registers.sources(step))))
            for name in step.dying:
                values.pop(name, None)
                if poison:
                    poison.pop(name, None)
        if block.closes:
            self.close_iteration(path, block, block.closes)
        elif block.last is None:
            self._move(path, block.next)
        else:
            self._run_last(path, block, block.last)

    def run_step(self, step: PtxStep, registers: RegisterFile, active: Mask) -> None:
        """Run a step that does not end its block, with its guard and with poison."""
        if (mask := self._guarded(step, registers, active)) is False:
            return
        if step.watch:
            step.watch(self.state, mask)
        operands, (_, perform, compute, *_) = registers.tracked_sources(step), step.semantics
        if perform:
            results = perform(self.state, step, mask, *operands)
        else:
            assert compute
            computed, poison = (
                compute(*[operand.value for operand in operands]),
                result_poison(step, operands),
            )
            if step.divides and self.state.memory.written is not None and not operands[1].value.all():
                undefined = self.state.memory.origin(step.site, _DIVISION_BY_ZERO)
                poison = np.where(operands[1].value == 0, undefined, 0 if poison is None else poison)
            results = [
                Tracked(value, poison) for value in ([computed] if len(step.results) == 1 else computed)
            ]
            if step.decides_loop:
                self.compared[step] = operands[0].value, operands[1].value, mask
        registers.assign(step.results, results, True if mask is active else mask)

    def _guarded(self, step: PtxStep, registers: RegisterFile, active: Mask) -> Mask:
        """The threads that run a step. It is `active` itself if they all do."""
        if (guard := step.instruction.guard) is None:
            return active
        self.state.memory.check_poison(step.site, registers.poison.get(guard.name), active, "a condition")
        holds = registers.values[guard.name]
        holds = ~holds if guard.negated else holds
        mask = both(active, holds)
        return active if mask is not False and mask is not active and both(active, ~holds) is False else mask

    def _run_last(self, path: ThreadPath, block: DecodedBlock, step: PtxStep) -> None:
        """Run a step that jumps, returns, calls or waits."""
        mask, name = self._guarded(step, path.registers, path.mask), step.instruction.name
        self.on_last_step(step, path.mask, mask)
        if mask is False:
            return self._move(path, block.next)
        if mask is not path.mask:
            self._move(path.part(both(path.mask, ~mask)), block.next)
            path.mask = mask
        if name == "bra":
            if self.state.returned is not None and step in (self.program.returns or ()):
                self.state.returned = either(self.state.returned, mask)
            self._move(path, block.targets[0])
        elif step.waits:
            if step.watch:
                step.watch(self.state, mask)
            self._free(self.room.enter(Waiter(path, step, path.registers.tracked_sources(step))))
        elif name == "brx":
            index = self.state.decided(step, path.registers.tracked_sources(step)[0], mask, "a jump")
            for choice in np.unique(of_active(mask, index)[0]):
                self._move(path.part(both(mask, index == choice)), block.targets[choice])
        elif name == "call":
            self._call(path, block, step)
        elif name == "trap":
            (thread,) = self.state.group.first(mask)
            raise self.state.source.fault(
                "assertion", f"{thread} runs a trap", step.site, "trap", threads=(thread,)
            )
        elif name == "ret" and path.callers:
            caller = ThreadPath(path.position[:-1], mask, path.callers[-1].copy(), path.callers[:-1])
            self._move(caller, self.blocks[caller.position[-1]].next)
        else:
            self._end(mask)

    def on_last_step(self, step: PtxStep, active: Mask, taking: Mask) -> None:
        """Called at the end of a block, with the threads that are there and those whose guard holds."""

    def _move(self, path: ThreadPath, number: int | None) -> None:
        assert number is not None
        block, calls = self.blocks[number], path.position[:-1]
        if block.only_exits:  # at once, so that no barrier waits for these threads
            return self._end(path.mask)
        if block.latch is not None:  # the loop is entered anew
            self.watches.pop((*calls, block.latch), None)
        path.position = (*calls, number)
        self._make_ready(path)

    def _make_ready(self, path: ThreadPath) -> None:
        if (other := self.ready.setdefault(path.position, path)) is not path:
            *calls, current = (self.blocks[number] for number in path.position)
            other.absorb(path, [*(self.blocks[call.next or 0].live for call in calls), current.live])

    def _end(self, mask: Mask) -> None:
        self.state.alive = mask is not True and both(self.state.alive, ~mask)
        if self.room.waiters:
            self._free(self.room.release())

    def _free(self, freed: Iterable[Freed]) -> None:
        for path, step, results in freed:
            path.registers.assign(step.results, results)
            self._move(path, self.blocks[path.position[-1]].next)

    def _wake(self) -> None:
        for path, _ in self.stuck:
            self._make_ready(path)
        self.stuck = []

    def close_iteration(self, path: ThreadPath, latch: DecodedBlock, loop: LoopSummary) -> None:
        """Send a path from a loop's latch to its header, where it may sleep."""
        progress, verdict = self.state.progress, LoopVerdict.RUNS
        if (watch := self.watches.get(path.position)) is None:
            watch = self.watches[path.position] = LoopWatch(loop)
        if watch.count_iteration():
            threads = int(np.count_nonzero(path.mask)) * self.state.group.size // np.size(path.mask)
            progress.is_watched |= loop.reads_memory and (loop.polls or watch.is_suspect)
            verdict = watch.judge(path, threads, progress.changes, self.compared)
        path.position = (*path.position[:-1], latch.next or 0)
        if verdict is LoopVerdict.ENDLESS:
            why = f"has run {watch.iterations:,} iterations of this loop, and is not coming closer to its end"
            raise self._never_finishes(path, loop, why, "it seems")
        if (
            verdict is LoopVerdict.STUCK
            and loop.has_barrier
            and (self.ready or self.room.waiters or self.yielded)
        ):
            verdict = LoopVerdict.YIELDS  # the others may need it at its barriers
        if verdict is LoopVerdict.STUCK:
            if not self.stuck:
                self.stuck_at, self.signals_seen = progress.changes, progress.signals
            self.stuck.append((path, loop))
        elif verdict is LoopVerdict.YIELDS:
            self.yielded.append(path)
        else:
            self._make_ready(path)

    def _never_finishes(self, path: ThreadPath, loop: LoopSummary, why: str, case: str) -> Fault:
        (thread,) = self.state.group.first(path.mask)
        reason = f"it {'seems never to finish' if case == 'it seems' else 'never finishes'}: {thread} {why}"
        return self.state.source.fault("never finishes", reason, loop.site, case, threads=(thread,))

    def _call(self, path: ThreadPath, block: DecodedBlock, step: PtxStep) -> None:
        """Enter functions. Their results and parameters are variables of the caller, passed by address."""
        state, operands = self.state, path.registers.tracked_sources(step)
        first = step.instruction.operands[0]
        position = len(first.items) if isinstance(first, OperandList) else 0
        pointers = state.decided(step, operands.pop(position), path.mask, "a call").view(ADDRESS)
        params = [operand.value for operand in operands]
        for pointer in np.unique(of_active(path.mask, pointers)[0]).tolist():
            part, name = path.part(both(path.mask, pointers == pointer)), state.space.functions.get(pointer)
            if name in BUILTINS:
                BUILTINS[name](state, step, part.mask, params)
                self._move(part, block.next)
            elif name is None or len(path.position) > MOST_OPEN_CALLS:
                (thread,) = state.group.first(part.mask)
                why = (
                    f"has more than {MOST_OPEN_CALLS} calls open"
                    if name
                    else "calls a pointer to no function"
                )
                kind, case = ("never finishes", "in calls") if name else ("out of bounds", "address")
                raise state.source.fault(kind, f"{kind}: {thread} {why}", step.site, case, threads=(thread,))
            elif callee := self.program.functions.get(name):
                variables = (*callee.function.results, *callee.function.params)
                if any(variable.space == "reg" for variable in variables):
                    raise state.unsupported(step, f"parameters in registers, which `{name}` has")
                given = {variable.name: address for variable, address in zip(variables, params)}
                registers = self._entry_registers(callee, len(path.position), given)
                callers = (*path.callers, path.registers)
                self._make_ready(ThreadPath((*path.position, callee.entry), part.mask, registers, callers))
            else:
                raise state.unsupported(step, f"the function `{name}`, which the PTX does not define")

    def _entry_registers(
        self, decoded: DecodedFunction, depth: int, params: dict[str, Value]
    ) -> RegisterFile:
        """What a function finds at its start: addresses, special registers, and others that are undefined."""
        registers, space, memory = RegisterFile({}), self.state.space, self.state.memory
        for name in self.blocks[decoded.entry].live:
            variable = decoded.function.variables.get(name)
            if name in params or name in self.specials:
                value = params[name] if name in params else self.specials[name]
            elif variable and variable.space in ("local", "param"):
                value = lanes(space.local(decoded.function, variable, depth), ADDRESS)
            elif name in space.addresses:
                value = lanes(space.addresses[name], ADDRESS)
            else:
                value = _ZERO
                if memory.written is not None:
                    what = self.program.lines.unset_variable(decoded.function.name, name)
                    cause = UndefinedValue("uninitialized", f"{what} is read before it is given a value")
                    registers.poison[name] = lanes(memory.origin(decoded.first_use(name), cause), ADDRESS)
            registers.values[name] = value
        return registers
