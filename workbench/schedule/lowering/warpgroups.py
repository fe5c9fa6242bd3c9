"""The three innermost loops of a contraction as one `wgmma`, which four warps issue together."""

from collections.abc import Mapping, Sequence

from workbench import ir
from workbench.arith import simplify
from workbench.schedule.lowering.leaves import LeafTable
from workbench.schedule.lowering.tensorize import TensorCores, unrolled
from workbench.targets import WARP, WARPGROUP, Target


class WarpgroupCores(TensorCores):
    """Lowers a nest that is tensorized with "wgmma". Its `lane` is the thread's number in the warpgroup.

    Each warp holds 16 rows of the results, in the panels that `mma.sync` would give it. Operands are read
    straight from their shared tiles, except for a first operand that the threads have computed.
    """

    threads, covers_depth = WARPGROUP, True

    def _require_instruction(self, sizes: Sequence[int], target: Target) -> None:
        mma, (rows, columns, depth) = self.mma, sizes
        if not target.has_wgmma:
            reason = f"the {target.name} ({target.arch}) lacks wgmma, which only sm_90 has"
            raise self.error(reason, "leave out `instruction`, or build for an H100")
        if mma.a.type == "tf32":
            reason = "wgmma would cut float32 values short, where wb.tf32 rounds them"
            raise self.error(reason, "leave out `instruction`")
        wgmma = ir.warpgroup_instruction(mma, (rows, columns, depth))
        if wgmma is None:
            step = 8 if mma.c.dtype.is_float else 16
            lengths = f"64, a multiple of {step} up to 256, and {mma.shape[2]} long"
            raise self.error(
                f"its loops must be the innermost three, and {lengths}", "split and reorder them so"
            )
        self.wgmma = wgmma

    def _position(self, fragment: ir.Fragment, element: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
        row, column = fragment.position(self.lane % WARP, element)
        return simplify(fragment.shape[0] * (self.lane // WARP) + row), simplify(column)

    def multiply(
        self,
        leaves: LeafTable,
        loops: Sequence[ir.For],
        accumulators: Sequence[ir.Element],
        held: Mapping[ir.Element | None, ir.Element],
        around: Sequence[ir.For] = (),
    ) -> ir.Body:
        """Start all the products of these loops as one group, and wait for it.

        While one warpgroup waits, the tensor cores work for the others on the multiprocessor.
        """
        products, registers = [], []
        for number, (a, b) in self.operands.items():
            total = accumulators[number].buffer[(*accumulators[number].indices[:-3], 0, 0, 0)]
            if a is None or a in held:
                a = held[a]
                registers.append(a.buffer.name)
            else:
                self._require_readable(a, self.i)
            self._require_readable(b, self.j)
            product = ir.WarpgroupMultiply(self.wgmma, total, a, b, (self.i, self.j, self.k))
            products.append(leaves.call(f"multiply_{self.name}", {}, (product,)))
            registers.append(total.buffer.name)
        names = tuple(dict.fromkeys(registers))
        started = unrolled([*around, *loops], *products)
        return ir.WarpgroupFence(names), *started, ir.WarpgroupCommit(), ir.WarpgroupWait(0, names)

    def _require_readable(self, operand: ir.Element, outer: ir.Var) -> None:
        if self._along(operand, outer) is outer and operand.dtype.itemsize != 2:
            reason = (
                f"wgmma transposes only 16-bit values, and {operand.buffer.name!r} runs along {outer.name!r}"
            )
            raise self.error(reason, f"precompute it with {self.k.name!r} as its last dimension")
