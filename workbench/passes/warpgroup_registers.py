"""The registers of a block that uses `wgmma`, whose accumulators cannot spill during a product."""

import math

from workbench import ir
from workbench.errors import ScheduleError
from workbench.targets import REGISTER_STEP, WARPGROUP

PRODUCER_REGISTERS = 40  # of a thread, where `setmaxnreg` moves them
_MOST_REGISTERS = 240
_MANY_ACCUMULATORS = 128  # of a thread
_REGISTER_LIMIT = 255  # of any thread
_OTHER_REGISTERS = 26  # that ptxas asks for, beside an instruction's accumulators


def _accumulators(function: ir.Function) -> int:
    buffers = {product.accumulator.buffer for product in ir.find_all(function.body, ir.WarpgroupMultiply)}
    return sum(math.prod(buffer.static_shape or ()) for buffer in buffers)


def _at_launch(function: ir.Function, threads: int) -> int:
    return function.target.registers_for(threads * max(function.min_blocks, 1))


def needs_more_registers(function: ir.Function, consumers: int) -> bool:
    """Whether several warpgroups hold so many results that an even share of the registers may not do."""
    return (
        _accumulators(function) >= _MANY_ACCUMULATORS and consumers > WARPGROUP and function.min_blocks <= 1
    )


def consumer_registers(function: ir.Function, consumers: int) -> int:
    """What is left for each computing thread, of the registers that the block is launched with."""
    threads = consumers + WARPGROUP
    spare = _at_launch(function, threads) * threads - PRODUCER_REGISTERS * WARPGROUP
    return min(spare // consumers // REGISTER_STEP * REGISTER_STEP, _MOST_REGISTERS)


def check_registers(function: ir.Function) -> None:
    """Refuse accumulators that do not fit. ptxas would fail, or wait for each product before the next.

    One instruction must fit in what a thread starts with, even if `setmaxnreg` gives it more.
    """
    if not function.target.has_wgmma or not (products := ir.find_all(function.body, ir.WarpgroupMultiply)):
        return
    threads = math.prod(ir.evaluate_size(extent, {}) for extent in function.block)
    first = min(_at_launch(function, threads), _REGISTER_LIMIT)
    later = max([first, *(s.count for s in ir.walk(function.body) if isinstance(s, ir.SetRegisters))])
    widest = max(products, key=lambda product: product.instruction.c.size)
    for held, limit in ((widest.instruction.c.size, first), (_accumulators(function), later)):
        if held + _OTHER_REGISTERS > limit:
            sharers = f"{threads} threads" + f" in each of {function.min_blocks} blocks" * (
                function.min_blocks > 1
            )
            reason = (
                f"a thread needs {held + _OTHER_REGISTERS} registers, and with {sharers} it can have {limit}"
            )
            fix = "give a warpgroup fewer results, or use fewer warpgroups"
            raise ScheduleError("fit", f"wgmma's {held} accumulators", reason, fix)
