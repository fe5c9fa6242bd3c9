"""One random use of each family of NumPy's operations. Each adds a step on a variable to a `Draft`."""

import math

import numpy as np

from tests.support.array_drafts import INTEGERS, require, spelt

UNARY = """negative positive abs fabs sign square reciprocal sqrt cbrt exp exp2 expm1 log log2 log10 log1p
    sin cos tan arcsin arccos arctan sinh cosh tanh arcsinh arccosh arctanh floor ceil rint trunc round
    isnan isinf isfinite isposinf isneginf logical_not invert deg2rad rad2deg sinc nan_to_num conjugate
    real copy"""
BINARY = """add subtract multiply divide floor_divide remainder fmod maximum minimum fmax fmin hypot logaddexp
    logaddexp2 heaviside logical_and logical_or logical_xor less greater_equal equal bitwise_xor"""
OPERATORS = "+ + + - - * * * / // % < <= > >= == !="
REDUCTIONS = "sum sum sum mean mean max max min prod var std any all argmax argmin"


def _options(**options):
    return "".join(f", {name}={value}" for name, value in options.items() if value is not None)


def _call(d, name, x, arguments=""):
    """As a function or, where there is one, as a method."""
    is_method = hasattr(np.ndarray, name) and d.chance(0.6)
    return f"{x}.{name}({arguments.removeprefix(', ')})" if is_method else f"np.{name}({x}{arguments})"


def _converts(x, dtype):
    """Whether NumPy defines the conversion: it does not for a float beyond an integer type."""
    values = getattr(x, "values", None)
    if np.dtype(dtype).kind not in "iu" or (values and x.kind != "f"):
        return True
    return values and all(
        ((v >= (0 if np.dtype(dtype).kind == "u" else -99)) & (v < 99)).all() for v in values
    )


def unary(d, x):
    if d.chance(0.25):
        forms = "-{}", "abs({})", "~{}", "{} ** 2", "{} ** 3", "{} ** 0.5", "{} * 0.3", "{} / 7", "2.0 ** {}"
        return d.add(
            d.pick(*forms, "np.round({}, 1)", "np.round({}, -1)", "wb.sigmoid({})", "wb.erf({})").format(x),
            "elementwise",
        )
    name = d.pick(*UNARY.split())
    # NumPy leaves the reciprocal of an integer 0 to the processor.
    require(name != "reciprocal" or x.kind == "f" or all(v.all() for v in x.values))
    require(name != "nan_to_num" or x.dtype != "bfloat16")  # which NumPy does not take for a float
    return d.add(f"np.{name}({x})", "elementwise")


def binary(d, x):
    a, b = d.random.sample([x, d.partner(x)], 2)
    if d.chance(0.7):
        extra = ["&", "|", "^", "<<", ">>"] * 2 if x.kind != "f" else []
        return d.add(f"{a} {d.pick(*OPERATORS.split(), '**', *extra)} {b}", "elementwise")
    if d.chance(0.15):
        # The sign of a computed zero or NaN depends on the order of operations, so these get arguments.
        signed = d.new_input(x.dims)
        forms = "np.copysign({0}, {1})", "np.arctan2({1}, abs({0}))", "np.signbit({1}) ^ ({0} > 0)"
        return d.add(d.pick(*forms).format(x, signed))
    if d.chance(0.15):
        forms = "np.isclose({}, {})", "np.divmod({}, {})[1]", "np.float_power({}, {})"
        require(d.half != "bfloat16")
        return d.add(d.pick(*forms, "np.subtract.outer({}, {})").format(a, b))
    dtype = d.pick(*[None] * 8, "np.float64", "np.int64")
    return d.add(f"np.{d.pick(*BINARY.split())}({a}, {b}{_options(dtype=dtype)})", "elementwise")


def choice(d, x):
    test = x if d.chance(0.1) else f"{x} {d.pick('>', '<=', '!=')} {d.partner(x)}"
    require(not d.is_careless)  # np.where wraps a Python integer that does not fit, and workbench refuses it
    a, b = d.random.sample([x, d.partner(x)], 2)
    clips = f"np.clip({x}, {d.number(x.kind)}, {d.pick(None, 3, b)})", f"{x}.clip(None, {b})"
    select = f"np.select([{x} > 1, {x} < 0], [{a}, {b}], {d.number(x.kind)})"
    return d.add(d.pick(*[f"np.where({test}, {a}, {b})"] * 5, *clips, select))


def convert(d, x):
    dtype = d.any_type()
    source = x if _converts(x, dtype) else f"np.where({x} > 0, np.minimum({x}, 90), 0)"
    return d.add(f"{source}.astype({spelt(dtype)})")


def create(d, x):
    made = d.pick(f"np.zeros_like({x})", f"np.ones_like({x}, {spelt(d.any_type())})", f"np.full_like({x}, 3)")
    if x.ndim and x.is_fixed(-1) and d.chance(0.6):
        row = [d.pick(0, 1, 2, 5) for _ in range(x.length(-1))]
        made = d.pick(f"np.arange({len(row)})", f"np.array({row}, np.int8)", f"np.float32({row})", str(row))
    elif x.ndim and d.chance(0.5):
        causal = f"(wb.arange({x.extent(0)}).reshape(-1{', 1' * (x.ndim - 1)}) >= wb.arange({x.extent(-1)}))"
        filled = f"wb.full({x}.shape[-1:], 2, {spelt(d.any_type())})", f"wb.zeros({x}.shape, 'float32')"
        made = d.pick(f"{x}.shape[{d.axis(x)}]", f"wb.arange({x.extent(-1)})", causal, *filled)
    return d.add(f"{x} {d.pick('+', '*', '>')} {made}")


def _slice(d, length):
    def end():
        return d.random.randint(-length - 1, length + 1) if d.chance(0.15) else ""

    if d.chance(0.5):
        return d.pick(":", ":", "1:", ":-1", "1:-1", "::2", "1::2", "::-1", f":{length // 2 + 1}", "-2:")
    return f"{end()}:{end()}:{0 if d.errs() else d.pick('', 1, 2, 3, -1, -2)}"


def _basic_parts(d, x):
    """An integer or a slice for each axis."""
    lengths = [x.length(axis) + 2 * d.errs() for axis in range(x.ndim)]
    return [str(d.random.randrange(-n, n)) if n and d.chance(0.2) else _slice(d, n) for n in lengths]


def _key(d, parts):
    """The parts as an index, with some left to `...` or left out, and with new axes."""
    parts = [*parts, *["0"] * d.errs()]
    if d.chance(0.3):
        start = d.random.randint(0, len(parts))
        parts[start : d.random.randint(start, len(parts))] = ["..."]
    elif d.chance(0.2):
        parts = parts[: d.random.randint(1, max(len(parts), 1))]
    while d.chance(0.2):
        parts.insert(d.random.randint(0, len(parts)), "None")
    return ", ".join(parts) or "..."


def index(d, x):
    return d.add(f"{x}[{_key(d, _basic_parts(d, x))}]", "view")


def _positions(d, x, axis, dims):
    require(x.length(axis))
    if all(len(set(n)) == 1 for n in dims) and math.prod(n[0] for n in dims) < 13 and d.chance(0.3):
        n, random = x.length(axis), np.random.default_rng(d.random.randrange(1000))
        positions = random.integers(-n, n + 3 * d.errs(), [n[0] for n in dims])
        require(positions.size)
        return f"np.array({positions.tolist()})" if d.chance(0.5) else str(positions.tolist())
    return d.new_input(dims, d.pick("int32", "int32", "int64", *INTEGERS[:-1]), x.dims[axis]).name


def gather(d, x):
    require(x.ndim)
    axis, dims = d.random.randrange(x.ndim), [d.dim() for _ in range(d.pick(0, 1, 1, 1, 2))]
    if d.chance(0.2):
        mode = d.pick(None, "'wrap'", "'clip'")
        return d.add(f"np.take({x}, {_positions(d, x, axis, dims)}{_options(axis=axis, mode=mode)})")
    if d.chance(0.3):
        positions = f"{x}.{d.pick('argmax', 'argmin')}({axis}, keepdims=True)"
        if d.chance(0.7):
            dims = [d.dim() if n == axis else d.pick(dim, dim, d.fixed(1)) for n, dim in enumerate(x.dims)]
            positions = d.new_input(dims, "int64", x.dims[axis])
        return d.add(f"np.take_along_axis({x}, {positions}, {axis})")
    parts = _basic_parts(d, x)
    for axis in d.random.sample(range(x.ndim), d.pick(1, 1, min(2, x.ndim), x.ndim)):
        parts[axis] = _positions(d, x, axis, d.narrowed(dims))
    if x.is_fixed(axis) and d.chance(0.1):
        parts[axis] = f"np.array({[d.chance(0.6) for _ in range(x.length(axis))]}, bool)"
    return d.add(f"{x}[{_key(d, parts)}]")


def transpose(d, x):
    forms = [f"{x}.T", _call(d, "transpose", x, f", {d.axes(x, x.ndim)}")]
    if x.ndim:
        pair = f", {d.axis(x)}, {d.axis(x)}"
        forms += [
            f"{x}.mT",
            _call(d, "swapaxes", x, pair),
            f"np.moveaxis({x}{pair})",
            f"np.flip({x}, {d.axes(x)})",
        ]
        forms += [f"np.rot90({x}, {d.pick(1, 2, 3, -1)})", f"np.diagonal({x}, {d.pick(0, 0, 1, -2)}{pair})"]
    return d.add(d.pick(*forms), "view")


def reshape(d, x):
    """Split axes into factors, and merge neighbours."""
    factors = []
    for axis in range(x.ndim):
        divisors = [n for n in range(2, 17) if all(length % n == 0 for length in x.dims[axis])]
        n = d.pick(*divisors) if divisors and d.chance(0.5) else None
        factors += (
            [x.extent(axis)] if n is None else d.random.sample([str(n), f"({x.extent(axis)} // {n})"], 2)
        )
    if d.chance(0.3):
        d.random.shuffle(factors)
    shape = []
    for factor in [*factors, *["1"] * d.chance(0.2), *["2"] * d.errs()]:
        shape.append(f"{shape.pop()} * {factor}" if shape and d.chance(0.4) else factor)
    shape = [size if x.name in size else str(eval(size)) for size in shape]
    if shape and d.chance(0.4):
        shape[d.random.randrange(len(shape))] = "-1"
    order = _options(order=d.pick(*[None] * 7, "'F'"))
    return d.add(
        _call(d, "reshape", x, f", ({''.join(f'{size}, ' for size in shape).strip()}){order}"), "view"
    )


def change_rank(d, x):
    units = tuple(axis for axis, n in enumerate(x.dims) if n == d.fixed(1) or d.errs())
    wider = [d.pick("3", "1") if n == d.fixed(1) else x.extent(axis) for axis, n in enumerate(x.dims)]
    forms = [
        f"np.expand_dims({x}, {d.axis(x, 1)})",
        _call(d, "squeeze", x, f", {units}" if d.runs > 1 or d.chance(0.5) else ""),
        f"np.broadcast_to({x}, [{', '.join([d.pick('1', '2', '5'), *wider])}])",
        f"np.atleast_{d.pick(1, 2, 3)}d({x})",
        _call(d, "ravel", x),
        f"{x}.flatten()",
    ]
    return d.add(d.pick(*forms), "view")


def window(d, x):
    axes = d.axes(x, d.pick(1, 1, 2))
    shape = tuple(d.random.randint(1, max(1, min(4, x.length(axis)))) + 40 * d.errs() for axis in axes)
    return d.add(f"windows({x}, {shape}, axis={axes})", "view")


def reduce(d, x):
    name, keepdims = d.pick(*REDUCTIONS.split()), d.pick(None, None, True)
    axis = None if not x.ndim or d.chance(0.15) else d.axis(x)
    if d.chance(0.2):
        other = "ptp count_nonzero nansum nanmean linalg.norm linalg.vector_norm average add.reduce"
        name = d.pick(*other.split(), "maximum.reduce", "logical_or.reduce")
    if "arg" not in name and d.chance(0.2):
        axis = d.axes(x)
    extra = {
        "sum": {"dtype": d.pick("np.float64", "np.float32", "np.int16" if x.kind != "f" else None)},
        "mean": {"dtype": "np.float64"},
        "max": {"initial": 1},
        "var": {"ddof": 1},
        "std": {"ddof": 1},
        "linalg.norm": {"ord": d.pick(1, "np.inf")},
        "linalg.vector_norm": {"ord": d.pick(0, 1, 3, "-np.inf")},
    }
    options = extra.get(name, {}) if d.chance(0.3) else {}
    return d.add(_call(d, name, x, _options(axis=axis, keepdims=keepdims, **options)))


def contract(d, x):
    require(x.ndim)
    last, free = x.dims[-1], d.dim()
    match d.pick("@", "@", "@", "left", "dot", "inner", "tensordot", "other"):
        case "@":
            dims = [last] if d.chance(0.2) else [*d.narrowed(x.dims[:-2]), last, free]
            return d.add(f"{x} @ {d.shaped(dims)}")
        case "left":
            return d.add(f"np.matmul({d.shaped([free, x.dims[-min(2, x.ndim)]][d.chance(0.2) :])}, {x})")
        case "dot":
            return d.add(_call(d, "dot", x, f", {d.shaped([d.dim(), last, free][d.pick(0, 1, 1) :])}"))
        case "inner":
            return d.add(f"np.{d.pick('inner', 'vecdot', 'outer')}({x}, {d.shaped([last])})")
        case "tensordot":
            axes = d.axes(x)
            other = d.shaped([free, *(x.dims[axis] for axis in axes)])
            return d.add(f"np.tensordot({x}, {other}, ({axes}, {tuple(range(1, len(axes) + 1))}))")
    if x.ndim > 1:
        return d.add(d.pick(f"np.trace({x}, {d.pick(0, 1, -1)})", f"np.vdot({x}, {d.shaped(x.dims)})"))
    mode = d.pick("full", "same", "valid")
    require(d.runs == 1 or max(free) <= x.length(0))  # with symbolic sizes, the filter comes second
    return d.add(f"np.{d.pick('convolve', 'correlate')}({x}, {d.shaped([free])}, {mode!r})")


def einsum(d, x):
    dims = dict(zip("abcdef", x.dims)) | {"y": d.dim(), "z": d.dim()}
    terms, operands = ["abcdef"[: x.ndim]], [x]
    for _ in range(d.pick(0, 1, 1, 1, 2)):
        terms.append("".join(d.random.choices(list(dims), k=d.pick(1, 2, 2, 3))))
        operands.append(d.shaped([dims[letter] for letter in terms[-1]]))
    letters = sorted(set("".join(terms)))
    # The order of a contraction is free, and with infinities it matters: inf * (2 - 1) is not inf * 2 - inf.
    require(all(np.isfinite(value).all() for operand in operands for value in operand.values))
    require(math.prod(max(dims[letter]) for letter in letters) <= 20 * d.most_elements)
    result = "".join(d.random.sample(letters, d.random.randint(0, min(4, len(letters))))) + "q" * d.errs()
    formula = ",".join(terms) + ("" if d.chance(0.15) else f"->{result}")
    formula = formula.replace("a", "...") if d.chance(0.2) else formula
    return d.add(f"np.einsum({formula!r}, {', '.join(map(str, operands))})")


def join(d, x):
    name = d.pick(*["concatenate", "stack"] * 3, "hstack", "vstack", "dstack", "column_stack", "append")
    axis = d.axis(x, name == "stack") if name in ("concatenate", "stack") else None
    parts = [x]
    for _ in range(1 if name == "append" else d.pick(0, 1, 1, 2, 3)):
        dims = list(x.dims)
        if name == "concatenate" and -x.ndim <= axis < x.ndim and d.chance(0.6):
            dims[axis] = d.dim()
        parts.insert(d.random.randint(0, len(parts)), d.shaped(dims))
    listed = ", ".join(map(str, parts))
    return d.add(
        f"np.append({listed})" if name == "append" else f"np.{name}([{listed}]{_options(axis=axis)})"
    )


def split(d, x):
    how = d.pick("split({}, 2", "array_split({}, 3", "split({}, [1, 3]", "split({}, [-1]")
    return d.add(f"np.{how.format(x)}, axis={d.axis(x)})[{d.pick(0, 1, -1)}]", "view")


def pad(d, x):
    require(x.ndim)
    widths = tuple((d.pick(0, 0, 1, 2, 5), d.pick(0, 1, 1, 3) - 4 * d.errs()) for _ in x.dims)
    mode = d.pick("", "", "", ", constant_values=3", ", constant_values=(1, 2)")
    mode = d.pick(mode, mode, f", {d.pick('edge', 'reflect', 'symmetric', 'wrap')!r}")
    return d.add(f"np.pad({x}, {d.pick(1, widths[0], widths, widths)}{mode})")


def rearrange(d, x):
    axis, k = d.axis(x), d.pick(0, 0, 1, -1, 3, -4)
    forms = [
        *[f"np.tril({x}, {k})", f"np.triu({x}, {k})"] * 2,
        f"np.diag({x}, {k})",
        f"np.roll({x}, {d.pick(1, -2, 19)}, {d.pick(axis, axis, None)})",
        _call(d, "repeat", x, f", {d.pick(1, 2, 3)}, {d.pick(axis, axis, None)}"),
        f"np.tile({x}, {d.pick(2, (2, 1), (1, 3), (2, 1, 2))})",
        f"np.diff({x}, {d.pick(1, 1, 2)}, {axis})",
    ]
    return d.add(d.pick(*forms))


def rarer(d, x):
    """The functions and options that are mostly other spellings of those above."""
    require(x.ndim)
    row, axis = d.shaped(x.dims[-1:]), d.axis(x)
    forms = [
        f"np.{d.pick('flipud', 'fliplr', 'matrix_transpose')}({x})",
        f"np.{d.pick('vsplit', 'hsplit', 'dsplit')}({x}, [1])[{d.pick(0, 1)}]",
        f"np.broadcast_arrays({x}, {row})[{d.pick(0, 1)}]",
        f"np.meshgrid({x}, {row}, indexing={d.pick('xy', 'ij')!r})[{d.pick(0, 1)}]",
        f"np.{d.pick('sum', 'any', 'all')}({x}, {axis}, where={row} > 0)",
        f"np.min({x}, {axis}, where={row} > 0, initial=3)",
        f"np.average({x}, -1, {row} * 0.0 + 2)",
        f"np.diff({x}, axis={axis}, prepend={d.pick(0, x)})",
    ]
    if x.is_fixed(0) and 0 < x.length(0) < 9:
        forms += [
            f"sum(row for row in {x})",
            f"np.repeat({x}, {d.random.choices(range(3), k=x.length(0))}, 0)",
        ]
    if hasattr(np, "matvec"):
        forms += [f"np.matvec({x}, {row})", f"np.vecmat({row}, np.matrix_transpose({x}))"]
        forms += [f"np.unstack({x}, axis={axis})[-1]"] * (d.runs == 1)
    return d.add(d.pick(*forms))


def _writable(d, x):
    # Whether a reshape is a view depends on the memory layout, so workbench refuses a write that would tell.
    is_reshaped = any("reshape(" in step.code or "ravel(" in step.code for step in d.steps)
    if x.name.startswith("X") or is_reshaped or not all(y.ndim for y in d.held) or d.chance(0.2):
        return d.add(f"{x}.copy()")
    return x


def _is_half(x):
    """NumPy rounds a running total of such values at each term, where a kernel may keep it in float32."""
    return x.kind == "f" and x.dtype.itemsize == 2


def scan(d, x):
    axis = None if not x.ndim or d.chance(0.15) else d.axis(x)
    require(not _is_half(x) or (x.size if axis is None else max(map(max, x.dims))) <= 64)
    dtype = d.pick(*[None] * 6, "np.float64", "np.int16" if x.kind != "f" else None)
    if d.chance(0.6):
        name = d.pick(*["cumsum"] * 5, "cumprod", "cumprod", "nancumsum", "nancumprod")
        require("nan" not in name or x.dtype != "bfloat16")  # which NumPy does not take for a float
        return d.add(_call(d, name, x, _options(axis=axis, dtype=dtype)))
    if d.chance(0.2) and hasattr(np, "cumulative_sum"):
        options = _options(axis=axis, dtype=dtype, include_initial=d.chance(0.6))
        return d.add(f"np.cumulative_{d.pick('sum', 'sum', 'prod')}({x}{options})")
    ufuncs = "add multiply maximum maximum minimum fmax fmin logaddexp logical_or logical_xor bitwise_and"
    return d.add(f"np.{d.pick(*ufuncs.split())}.accumulate({x}{_options(axis=axis)})")


def scatter(d, x):
    """Updates at positions from an array, which may repeat."""
    require(x.ndim)
    x, axis = _writable(d, x), d.random.randrange(x.ndim)
    ufunc = d.pick(None, None, None, "add", "add", "add", "subtract", "maximum", "minimum")
    require(not _is_half(x) or ufunc not in ("add", "subtract"))
    # Which of repeated positions wins depends, in NumPy, on the memory order of a matrix of positions.
    dims, parts = [d.dim() for _ in range(d.pick(0, 1, 1, 1, 2 if ufunc else 1))], _basic_parts(d, x)
    if d.chance(0.1):
        dims = [d.dim() if n == axis else dim for n, dim in enumerate(x.dims)]
        require(x.length(axis))
        return d.write(x, f"np.put_along_axis({x}, {d.new_input(dims, 'int64', x.dims[axis])}, 3, {axis})")
    for axis in d.random.sample(range(x.ndim), d.pick(1, 1, 1, min(2, x.ndim))):
        parts[axis] = _positions(d, x, axis, d.narrowed(dims))
    key = _key(d, parts)
    try:
        shapes = [np.shape(eval(f"{x}[{key}]", scope)) for scope in d.scopes]
    except (IndexError, ValueError):
        return d.write(x, f"{x}[{key}] = 1")
    require(max(map(math.prod, shapes)) <= d.most_elements)
    # With a matrix of positions, np.add.at reads past the end of values that it should broadcast.
    selected = list(zip(*shapes)) if len(dims) > 1 else d.narrowed(list(zip(*shapes)))
    source = d.shaped(selected, str(x.dtype)) if d.chance(0.8) else x.kind != "b" and 3
    if ufunc:
        return d.write(x, f"np.{ufunc}.at({x}, np.s_[{key}], {source})")
    return d.write(x, f"{x}[{key}] {d.pick('=', '=', '=', '+=')} {source}")


def write(d, x):
    """An update in place, or an assignment to a part, perhaps of another part of the same array."""
    x = _writable(d, x)
    key = _key(d, _basic_parts(d, x)) if d.chance(0.7) else None
    try:
        shapes = [np.shape(eval(f"{x}[{key or ...}]", scope)) for scope in d.scopes]
    except (IndexError, ValueError):
        return d.write(x, f"{x}[{key}] = 1")
    source = d.shaped(d.narrowed(list(zip(*shapes)))) if d.chance(0.7) else d.pick(0, 1, 3, d.number(x.kind))
    match d.pick("=", "=", "+=", "+=", "mask", "shift", "out"):
        case "=":
            require(isinstance(source, int) or _converts(source, x.dtype))
            return d.write(x, f"{x}[{key or ...}] = {source}")
        case "+=":
            operator = d.pick("+=", "+=", "-=", "*=", "/=" if x.kind == "f" else "^=")
            return d.write(x, f"{x}{f'[{key}]' if key else ''} {operator} {source}")
        case "mask":
            return d.write(x, f"{x}[{d.shaped(x.dims[: d.pick(1, 6, 6)])} > 0] = {d.pick(0, 1, 3)}")
        case "shift":
            return d.write(x, d.pick("{0}[1:] = {0}[:-1]", "{0}[..., :-1] += {0}[..., 1:]").format(x))
    return d.write(x, f"np.{d.pick('add', 'maximum')}({x}, {d.shaped(x.dims)}, out={x})")


VIEWS = [index, index, transpose, reshape, reshape, change_rank, window, split]
OPERATIONS = [
    *VIEWS,
    *[unary, binary, binary, reduce] * 3,
    *[choice, gather, contract, write, scan, scatter] * 2,
    *[convert, create, einsum, join, pad, rearrange, rarer],
]
