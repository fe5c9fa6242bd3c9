"""One function as one CUDA kernel: its signature, its shared memory and its statements."""

import math
from collections.abc import Sequence

from workbench import ir
from workbench.arith import simplify
from workbench.cuda.async_calls import AsyncCalls
from workbench.cuda.expressions import INDENT, ExpressionPrinter, static_threads
from workbench.cuda.ptx import load_matrix_name, matrix_multiply_name
from workbench.cuda.syntax import SUM, CppExpr, call, cast
from workbench.passes import TILE_ALIGNMENT, shared_bytes
from workbench.targets import BLOCK_AXES, GPU_AXES

MAX_STATIC_SHARED_BYTES = 48 * 1024
_TICKET_BYTES = 16
_LINE_WIDTH = 110
_ASSIGNING = ("+", "-", "*", "/", "%", "&", "|", "^", "<<", ">>")
_VECTORS = {(ir.FLOAT32, 8): "float2", (ir.FLOAT32, 16): "float4", (ir.FLOAT64, 16): "double2"}
_UNSIGNED = {1: "unsigned char", 2: "unsigned short", 4: "unsigned", 8: "unsigned long long"}
_RAW_VECTORS = {2: "unsigned short", 4: "unsigned", 8: "uint2", 16: "uint4"}


class KernelPrinter(ExpressionPrinter):
    """Prints a kernel in its constructor: `lines` is the text, and `positions` has each statement's line."""

    def __init__(self, function: ir.Function, entry: str, checked_tensors: list[str]) -> None:
        super().__init__(function, checked_tensors)
        self.positions: dict[ir.Stmt, int] = {}
        self.dynamic_shared_bytes = 0
        self._shared_lines: dict[ir.Buffer, int] = {}
        self._written = ir.written_buffers(function.body)
        self._aligned = _accessed_widely(function.body)

        parameters = [self._parameter(parameter) for parameter in function.params]
        self.fault_flag = self.names.declare("fault")
        self.gpu_ids = {axis: self.names.declare(axis[0] + axis[-1]) for axis in GPU_AXES}
        self.asynchronous = AsyncCalls(self, function)
        self._ticket = self._take_ticket()
        self._shared_memory()
        self._body(function.body)

        if self.uses_fault_flag:
            parameters.append(f"int* {self.fault_flag}")
        parameters += self.asynchronous.parameters
        opening = [*self._signature(entry, parameters), *self._signed_ids()]
        self.lines = [*opening, *self.lines, "}"]
        self.positions = {statement: len(opening) + line for statement, line in self.positions.items()}

    def _parameter(self, parameter: ir.Buffer | ir.Var) -> str:
        c_type, name = self.c_type(parameter.dtype), self.declare(parameter)
        if isinstance(parameter, ir.Var):
            return f"{c_type} {name}"
        restrict = "" if parameter.name in self.function.aliased else " __restrict__"
        return f"{'' if parameter in self._written else 'const '}{c_type}*{restrict} {name}"

    def _signature(self, entry: str, parameters: list[str]) -> list[str]:
        threads = static_threads(self.function)
        bounds = str(self.function.target.max_threads if threads is None else max(threads, 1))
        if self.function.min_blocks:
            bounds += f", {self.function.min_blocks}"
        declaration = f"{entry}({', '.join(parameters)}) {{"
        if len(declaration) > _LINE_WIDTH:
            declaration = f"{entry}(" + f",\n{' ' * len(entry)} ".join(parameters) + ") {"
        return [f'extern "C" __global__ void __launch_bounds__({bounds})', *declaration.split("\n")]

    def _signed_ids(self) -> list[str]:
        """Signed copies of the ids in use. CUDA's own are unsigned, so `threadIdx.x - 1` would wrap."""
        values, lines = dict(zip(GPU_AXES, GPU_AXES)), []
        if self._ticket:
            number, drawn, drawing = self._ticket
            lines.append(f"{INDENT}__shared__ __align__(16) unsigned {drawn}[1];")
            lines.append(f"{INDENT}const unsigned {number} = {drawing};")
            for axis, extent in zip(BLOCK_AXES, self.function.grid):
                if extent is not ir.ONE:
                    values[axis], number = f"{number} % gridDim.{axis[-1]}", f"{number} / gridDim.{axis[-1]}"
        ids = [f"{name} = {values[axis]}" for axis, name in self.gpu_ids.items() if axis in self.used_axes]
        return lines + ([f"{INDENT}const {self.c_type(ir.INDEX)} {', '.join(ids)};"] if ids else [])

    def _take_ticket(self) -> tuple[str, str, str] | None:
        """Where blocks wait for earlier ones: the number for blockIdx, its shared cell, and its call."""
        look = next((s for s in ir.walk(self.function.body) if isinstance(s, ir.LookBack)), None)
        if look is None:
            return None
        counter = CppExpr(self.in_scope[look.status.buffer])
        ticket, drawn = map(self.names.declare, ("ticket", "drawn"))
        return ticket, drawn, self.operations.helper("take_ticket", counter, CppExpr(drawn)).text

    def _shared_memory(self) -> None:
        """Declare the shared buffers: as static arrays if they fit, and else as parts of one dynamic pool."""
        sizes = shared_bytes(self.function)
        tiles = ir.async_tiles(self.function.body) if sizes and self.function.target.has_bulk_copy else ()
        is_dynamic = sum(sizes.values()) + _TICKET_BYTES * bool(self._ticket) > MAX_STATIC_SHARED_BYTES
        if is_dynamic := is_dynamic or bool(tiles):
            # All the kernels of a file must declare one name alike.
            name, alignment = ("aligned_memory", TILE_ALIGNMENT) if tiles else ("shared_memory", 16)
            pool = self.names.declare(name)
            self.emit(
                f"extern __shared__ __align__({alignment}) unsigned char {pool}[];  // sized at the launch"
            )
        for buffer, size in sizes.items():
            c_type, name = self.c_type(buffer.dtype), self.declare(buffer)
            if is_dynamic:
                start = f"{pool} + {self.dynamic_shared_bytes}" if self.dynamic_shared_bytes else pool
                self.emit(f"{c_type}* const {name} = reinterpret_cast<{c_type}*>({start});")
                self.dynamic_shared_bytes += size
            else:
                self.emit(f"__shared__ __align__(16) {c_type} {name}[{self._cells(buffer)}];")
            self._shared_lines[buffer] = len(self.lines) - 1

    def _cells(self, buffer: ir.Buffer) -> int:
        if buffer.static_shape is None:
            raise self.refusal(
                f"the {buffer.scope} buffer {buffer.name!r} has a symbolic size",
                "keep localize_buffers among the passes, or stage it inside a loop of constant extent",
            )
        return max(math.prod(buffer.static_shape), 1)  # C++ has no empty arrays

    def _body(self, body: ir.Body) -> None:
        for previous, statement in zip((None, *body), body):
            self.start_statement()
            if self.indent == INDENT and _starts_a_phase(statement, previous):
                self.lines.append("")
            self._statement(statement, previous)

    def _line(self, statement: ir.Stmt, text: str) -> None:
        self.positions.setdefault(statement, len(self.lines))
        self.emit(text)

    def _statement(self, statement: ir.Stmt, previous: ir.Stmt | None) -> None:
        match statement:
            case ir.Store():
                self._store(statement, previous)
            case ir.Let(var, value):
                text = self.value(value).text
                self._line(statement, f"const {self.c_type(var.dtype)} {self.declare(var)} = {text};")
            case ir.For(var=ir.Var(role=ir.Role.GPU), body=body) | ir.Cooperative(body=body):
                self.positions.setdefault(statement, len(self.lines))
                outer = {**self.in_scope}
                self._body(body)
                self.in_scope = outer
            case ir.For():
                self._loop(statement)
            case ir.If():
                self._branch(statement)
            case ir.Allocate():
                self._allocate(statement)
            case ir.Atomic():
                self._atomic(statement)
            case ir.LookBack():
                self._look_back(statement)
            case ir.Barrier(0):
                self._line(statement, "__syncthreads();")
            case ir.Leader(is_producer=is_producer):
                raise self.missing_pass(statement, "specialize_warps" if is_producer else "remove_gpu_loops")
            case ir.Invoke():
                raise self.missing_pass(statement, "replace_calls")
            case ir.AllReduce():
                raise self.missing_pass(statement, "lower_all_reduce")
            case _:
                self._line(statement, f"{self._instruction(statement).text};")

    def _store(self, store: ir.Store, previous: ir.Stmt | None) -> None:
        """Print a store, as the initializer of the declaration before it or with `+=` where it can."""
        buffer, value = store.target.buffer, store.value
        lines_before = len(self.lines)
        target, code = self.element(store.target).text, self.value(value)
        is_scalar = not buffer.shape and buffer.scope is ir.Scope.LOCAL
        is_first_value = is_scalar and isinstance(previous, ir.Allocate) and previous.buffer is buffer
        if is_first_value and len(self.lines) == lines_before and buffer not in value.buffers:
            declaration = self.lines.pop().strip().removesuffix(";")
            self._line(store, f"{declaration} = {code.text};")
        elif code.symbol in _ASSIGNING and isinstance(value, ir.Apply) and value.args[0] is store.target:
            self._line(store, f"{target} {code.symbol}= {self.operand(value.args[1]).text};")
        else:
            self._line(store, f"{target} = {code.text};")

    def _loop(self, loop: ir.For) -> None:
        start, stop = self.value(loop.start), self.value(loop.stop)
        if loop.stop.buffers:  # the body may change what it reads
            stop = self.temporary(stop, ir.INDEX, f"{loop.var.name}_stop")
        if loop.kind is not ir.LoopKind.SERIAL:
            self.emit("#pragma unroll")
        outer, c_type = self.indent, self.c_type(loop.var.dtype)
        with self.block():
            name = self.declare(loop.var)
            self.positions.setdefault(loop, len(self.lines))
            header = f"for ({c_type} {name} = {start.text}; {name} < {stop.within(SUM)}; ++{name})"
            self.lines.append(f"{outer}{header} {{")
            if loop.until is not None:
                self.start_statement()
                self.emit(f"if ({self.value(loop.until).text}) break;")
            self._body(loop.body)
        self.emit("}")

    def _atomic(self, atomic: ir.Atomic) -> None:
        """One instruction where the GPU has it, and else a loop of compare-and-swap."""
        op, dtype, helper = atomic.op, atomic.target.dtype, self.operations.helper
        [cell], value = self.addresses(atomic.target), self.value(atomic.value)
        bits = _UNSIGNED[dtype.itemsize]
        if op == "set":
            code = helper("store_relaxed", cell, self.operations.exactly(value, dtype), template=bits)
        elif op == "add" and dtype is ir.INT64:  # CUDA adds only unsigned ones, which wrap alike
            code = call("atomicAdd", call(f"reinterpret_cast<{bits}*>", cell), cast(value, bits))
        elif dtype.itemsize >= 4 and (op == "add" or dtype.is_integer):
            code = call(f"atomic{op.title()}", cell, self.operations.exactly(value, dtype))
        elif dtype.itemsize == 1:
            raise self.refusal(f"a GPU has no atomic {op} of bytes", "use a wider type")
        else:
            old, new = (
                ir.Var(name, dtype, role=ir.Role.TEMPORARY, owner="atomic") for name in ("old", "update")
            )
            self.emit(f"const {self.c_type(dtype)} {self.declare(new)} = {value.text};")
            with self.block():
                parameter = f"{self.c_type(dtype)} {self.declare(old)}"
                change = f"[=]({parameter}) {{ return {self.value(ir.updated(op, old, new)).text}; }}"
            code = helper("atomic_update", cell, CppExpr(change), template=bits)
        self._line(atomic, f"{code.text};")

    def _look_back(self, look: ir.LookBack) -> None:
        """A call of the helper, with the reducer's state as a struct and its `combine` as a lambda."""
        reducer = look.reducer
        state, combine, before = map(self.names.declare, ("State", "combine", "before"))

        def packed(parts: Sequence[ir.Expr]) -> CppExpr:
            codes = [self.operations.exactly(self.operand(part), part.dtype).text for part in parts]
            return CppExpr(f"{state}{{{', '.join(codes)}}}")

        fields = " ".join(f"{self.c_type(part.dtype)} {part.name};" for part in reducer.old)
        self.emit(f"struct {state} {{ {fields} }};")
        first, second = map(self.names.declare, ("earlier", "later"))
        self.emit(f"const auto {combine} = []({state} {first}, {state} {second}) {{")
        with self.block():
            for name, parts in ((first, reducer.old), (second, reducer.new)):
                self.in_scope |= {part: f"{name}.{part.name}" for part in parts}
            self.emit(f"return {packed(reducer.combined).text};")
        self.emit("};")
        given = (
            *self.addresses(look.status),
            self.value(look.tile),
            self.value(look.thread),
            packed(look.total),
        )
        code = self.operations.helper(
            "look_back", *given, packed(reducer.identity), CppExpr(combine), template=look.width
        )
        self._line(look, f"const {state} {before} = {code.text};")
        stores = " ".join(
            f"{self.element(cell).text} = {before}.{part.name};"
            for cell, part in zip(look.prefix, reducer.old)
        )
        self.emit(f"if ({self.value(simplify((look.thread % look.width).equals(0))).text}) {{ {stores} }}")

    def _branch(self, branch: ir.If) -> None:
        self._line(branch, f"if ({self.value(branch.condition).text}) {{")
        with self.block():
            self._body(branch.then)
        if branch.otherwise:
            self.emit("} else {")
            with self.block():
                self._body(branch.otherwise)
        self.emit("}")

    def _allocate(self, allocate: ir.Allocate) -> None:
        buffer = allocate.buffer
        if buffer.scope is ir.Scope.SHARED:
            self.positions.setdefault(allocate, self._shared_lines[buffer])
            return
        alignment = "__align__(16) " if buffer in self._aligned else ""
        extent = f"[{self._cells(buffer)}]" if buffer.shape else ""
        self._line(allocate, f"{alignment}{self.c_type(buffer.dtype)} {self.declare(buffer)}{extent};")

    def _instruction(self, statement: ir.Stmt) -> CppExpr:
        """The helper call for a wide or asynchronous copy, or for a tensor-core instruction."""
        helper = self.operations.helper
        match statement:
            case ir.Copy(target, source, lanes, asynchronous):
                size = lanes * target.dtype.itemsize
                if size not in ((4, 8, 16) if asynchronous else (1, *_RAW_VECTORS)):
                    reason = f"no instruction copies {size} bytes, as `{statement}` would"
                    raise self.refusal(reason, "copy 4, 8 or 16 bytes at a time")
                if asynchronous:
                    return helper("copy_async", *self.addresses(target, source), template=size)
                if lanes == 1:
                    return CppExpr(f"{self.element(target).text} = {self.element(source).text}")
                vector = _VECTORS.get((target.dtype, size)) or _RAW_VECTORS[size]
                return helper("copy_as", *self.addresses(target, source), template=vector)
            case ir.CommitCopies():
                return helper("commit_copies")
            case ir.WaitCopies(pending):
                return helper("wait_copies", template=pending)
            case ir.LoadMatrix(target, source, count, transposed):
                return helper(load_matrix_name(count, transposed), *self.addresses(target, source))
            case ir.MatrixMultiply(total, a, b):
                return helper(matrix_multiply_name(statement.instruction), *self.addresses(total, a, b))
        if code := self.asynchronous.call(statement):
            return code
        reason = f"{type(statement).__name__} is not a statement that has a CUDA form"
        raise self.refusal(reason, "replace it in a pass")


def _starts_a_phase(statement: ir.Stmt, previous: ir.Stmt | None) -> bool:
    """Whether a blank line goes before a statement: after a loop or a barrier, but not before a barrier."""
    return isinstance(previous, ir.For | ir.Barrier) and not isinstance(statement, ir.Barrier)


def _accessed_widely(body: ir.Body) -> set[ir.Buffer]:
    """The buffers of wide copies and tensor-core instructions, which must be aligned."""
    statements = (statement for statement in ir.walk(body) if not isinstance(statement, ir.Store))
    return {operand.element.buffer for statement in statements for operand in statement.memory_operands()}
