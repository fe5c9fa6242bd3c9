"""A hand-written kernel's parameters as the launcher's plain data, from their C types or from the PTX."""

import numpy as np

from workbench.cuda.handwritten import CType
from workbench.ptx import PtxVariable
from workbench.ptx.data_flow import RegisterFlow
from workbench.runtime.handwritten.entries import KernelEntry
from workbench.runtime.launcher.signature import PointerParam, ScalarParam, Signature, StructField
from workbench.shared_layouts import TENSOR_MAP_ALIGNMENT, TENSOR_MAP_BYTES

_FLOATS = {"f16": "float16", "bf16": "bfloat16", "f32": "float32", "f64": "float64"}
_BYTES = ("int8", "uint8", "bytes8")


def entry_signature(entry: KernelEntry) -> Signature:
    defaults: list[tuple[str, None]] = []
    if entry.cuda:
        params = [c_param(name, c_type) for name, c_type in entry.cuda.parameters]
    else:
        kernel = entry.program.kernel
        flow = entry.program.functions[kernel.name].flow
        params = [_ptx_param(f"arg{at}", variable, flow) for at, variable in enumerate(kernel.params)]
        # Triton adds pointers to scratch memory, which few kernels use. A call may leave unused ones out.
        for variable, param in zip(kernel.params[::-1], params[::-1]):
            if not variable.is_pointer or variable.name in entry.program.used:
                break
            defaults.append((param.name, None))
    for at, variable in enumerate(entry.program.kernel.params if entry.program.has_tiles else ()):
        if variable.size == TENSOR_MAP_BYTES and variable.align >= TENSOR_MAP_ALIGNMENT:
            params[at] = ScalarParam(
                params[at].name, f"void{8 * variable.size}", declared="CUtensorMap", is_tensor_map=True
            )
    return Signature(
        entry.name,
        tuple(params),
        (),
        returns_tuple=False,
        defaults=tuple(defaults),
        follows_c=True,
        has_structs=any(
            isinstance(param, ScalarParam) and (param.fields is not None or param.is_tensor_map)
            for param in params
        ),
    )


def c_param(name: str, c_type: CType) -> PointerParam | ScalarParam:
    members = [StructField(m.offset, c_param(m.name, m.type), m.type.shape) for m in c_type.members or ()]
    fields = None if c_type.members is None else tuple(members)
    if c_type.is_pointer:
        dtypes = element_dtypes(c_type)
        return PointerParam(name, c_type.text, dtypes, c_type.size, not c_type.is_const, fields=fields)
    if c_type.dtype is None:
        return ScalarParam(name, f"void{8 * c_type.size}", declared=c_type.text, fields=fields)
    if c_type.text.removeprefix("const ").startswith("enum "):  # a field, whose sign is not known
        return ScalarParam(name, f"integer{8 * c_type.size}", declared=c_type.text)
    return ScalarParam(name, c_type.dtype.name, declared=c_type.text, lanes=c_type.lanes)


def element_dtypes(c_type: CType) -> tuple[str, ...]:
    """The dtypes of the arrays that may stand for a pointer or an array. A struct and void have none."""
    dtype = c_type.dtype
    if dtype is None:
        return ("uint64", "int64") if c_type.points_to_pointers else ()
    if dtype == np.int8 and c_type.lanes == 1 and "signed" not in c_type.text:
        return _BYTES  # a plain char is C's byte
    if dtype in (np.float32, np.float64) and c_type.lanes == 2:
        return dtype.name, f"complex{16 * dtype.itemsize}"  # cuComplex is a float2
    if dtype.kind == "c":
        return dtype.name, f"float{4 * dtype.itemsize}"
    return (dtype.name,)


def _ptx_param(name: str, variable: PtxVariable, flow: RegisterFlow) -> PointerParam | ScalarParam:
    bits, text = 8 * variable.size, f".{variable.type}"
    if variable.count != 1:
        return ScalarParam(name, f"void{bits}", declared=f"{text}[{variable.count}]")
    types = {variable.type} if variable.type in _FLOATS else _types_read_as(variable, flow)
    floats = {_FLOATS[kind] for kind in types & _FLOATS.keys()}
    is_integer = any(kind[0] in "su" for kind in types)
    if len(floats) == 1 and not is_integer:
        return ScalarParam(
            name, floats.pop(), declared=f"{text} that holds a float" if text[1] != "f" else text
        )
    dtype = f"{'integer' if is_integer and not floats else 'number'}{bits}"
    if bits == 64:
        return PointerParam(name, text, (), 0, True, "" if variable.is_pointer else dtype)
    return ScalarParam(name, dtype, declared=text)


def _types_read_as(variable: PtxVariable, flow: RegisterFlow) -> set[str]:
    """The types of the instructions that compute with a parameter. LLVM declares a float as just `.b32`."""
    holders, types = {variable.name}, set()
    for instruction, reads in flow.reads.items():
        if holders.isdisjoint(reads) or not instruction.modifiers:
            continue
        if instruction.name == "mov" or (instruction.name == "ld" and variable.name in reads):
            holders.update(flow.writes[instruction])
        elif instruction.modifiers[-1].lstrip("bfsu") == str(8 * variable.size):
            is_address = instruction.name in ("ld", "st", "atom", "red") and variable.size == 8
            types.add("u64" if is_address else instruction.modifiers[-1])
    return types
