"""The statements of Hopper's asynchronous units as calls of device helpers."""

from typing import NamedTuple

from workbench import ir
from workbench.cuda.async_ptx import warpgroup_multiply
from workbench.cuda.expressions import ExpressionPrinter
from workbench.cuda.syntax import CppExpr, call


class BoxedTensor(NamedTuple):
    """What a tensor map describes."""

    tensor: ir.Buffer
    view: ir.TensorView
    box: tuple[int, ...]
    swizzle: int


class AsyncCalls:
    """Spells one kernel's calls, and collects the tensor maps and the `wgmma` helpers that they need."""

    def __init__(self, printer: ExpressionPrinter, function: ir.Function) -> None:
        self.printer, self.helper = printer, printer.operations.helper
        self.tensor_maps: dict[BoxedTensor, str] = {}  # the name of each one's parameter
        self.generated: list[str] = []
        for copy in ir.find_all(function.body, ir.TensorCopy):
            if (key := _boxed(copy)) not in self.tensor_maps:
                self.tensor_maps[key] = printer.names.declare(f"{key.tensor.name}_map")

    @property
    def parameters(self) -> list[str]:
        return [f"const __grid_constant__ TensorMap {name}" for name in self.tensor_maps.values()]

    def call(self, statement: ir.Stmt) -> CppExpr | None:
        helper, addresses = self.helper, self.printer.addresses
        match statement:
            case ir.Barrier(threads):
                return helper("sync_consumers", template=threads)
            case ir.InitBarrier(barrier, arrivals):
                return helper("init_barrier", *addresses(barrier), CppExpr(str(arrivals)))
            case ir.ExpectBytes(barrier, size):
                return helper("expect_bytes", *addresses(barrier), CppExpr(str(size)))
            case ir.WarpArrive(barrier):
                return helper("warp_arrive", *addresses(barrier))
            case ir.WaitBarrier(barrier, parity):
                return helper("wait_barrier", *addresses(barrier), self.printer.value(parity))
            case ir.TensorCopy():
                return self._bulk_copy(statement)
            case ir.WaitBulkStores():
                return helper("wait_bulk_stores")
            case ir.AsyncFence():
                return helper("async_fence")
            case ir.WarpgroupMultiply():
                return self._multiply(statement)
            case ir.WarpgroupFence(registers):
                return helper("warpgroup_fence", *self._arrays(registers))
            case ir.WarpgroupCommit():
                return helper("warpgroup_commit")
            case ir.WarpgroupWait(pending, registers):
                return helper("warpgroup_wait", *self._arrays(registers), template=pending)
            case ir.SetRegisters(count, grows):
                return helper("take_registers" if grows else "give_back_registers", template=count)
        return None

    def _bulk_copy(self, copy: ir.TensorCopy) -> CppExpr:
        tensor_map = CppExpr(self.tensor_maps[_boxed(copy)])
        tile, *barrier = self.printer.addresses(copy.tile, *([] if copy.barrier is None else [copy.barrier]))
        name = f"bulk_{'load' if barrier else 'store'}_{len(copy.box)}d"
        return self.helper(name, tile, tensor_map, *barrier, *map(self.printer.value, copy.origin[::-1]))

    def _multiply(self, product: ir.WarpgroupMultiply) -> CppExpr:
        if not product.descriptors:
            raise self.printer.missing_pass(product, "flatten_buffers")
        name, text = warpgroup_multiply(product.instruction, in_registers=len(product.matrices) == 1)
        self.generated.append(text)
        in_registers = [product.accumulator, product.a][: 3 - len(product.matrices)]
        operands = self.printer.addresses(*in_registers)
        for matrix, layout in zip(product.matrices, product.descriptors):
            place = CppExpr(self.printer.in_scope[matrix.buffer]), self.printer.value(matrix.offset)
            numbers = f"{layout.leading}, {layout.stride}, {layout.swizzle}"
            operands.append(self.helper("matrix_descriptor", *place, template=numbers))
        flags = ", ".join(str(int(layout.is_transposed)) for layout in product.descriptors)
        return call(f"{name}<{flags}>", *operands)

    def _arrays(self, names: tuple[str, ...]) -> list[CppExpr]:
        in_scope = self.printer.in_scope.items()
        return [
            CppExpr(text) for item, text in in_scope if isinstance(item, ir.Buffer) and item.name in names
        ]


def _boxed(copy: ir.TensorCopy) -> BoxedTensor:
    return BoxedTensor(copy.cell.buffer, copy.view, copy.box, copy.swizzle)
