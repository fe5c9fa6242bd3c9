"""Layers of models, large enough for the default schedules to tile and fuse them, with random work around."""

from tests.support.array_drafts import require, spelt

SIDES = [8, 16, 16, 24, 32, 32, 48, 64, 64, 9, 17, 20, 33, 40, 63, 70]
IMAGE_SIDES = [8, 9, 12, 16, 18, 23]


def first_input(d):
    """A matrix, a batch of them, a batch of images, or a few long rows."""
    match d.pick(*["matrix"] * 5, "batch", "batch", "images", "images", "rows"):
        case "matrix":
            return d.new_input([d.dim(SIDES), d.dim(SIDES)])
        case "batch":
            return d.new_input([d.dim([1, 2, 3]), d.dim(SIDES), d.dim(SIDES)])
        case "images":
            channels = d.dim([1, 3, 4, 8, 16], may_vary=False)
            return d.new_input([d.dim([1, 2]), channels, d.dim(IMAGE_SIDES), d.dim(IMAGE_SIDES)])
    return d.new_input([d.dim([1, 2, 5]), d.dim([257, 1000, 2048, 4099, 7000])])


def _along(d, x, dtype=None):
    """A vector that broadcasts along one of x's axes."""
    axis = d.random.randrange(x.ndim)
    return f"{d.shaped([x.dims[axis]], dtype)}" + (
        f"[:{', None' * (x.ndim - 1 - axis)}]" * (axis < x.ndim - 1)
    )


def decorate(d, x):
    """Work that stands before or after a contraction: a scale, a bias, a mask, an activation or a view."""
    require(x.ndim)
    forms = [
        lambda: f"{x} * {d.pick(0.125, 2, 0.3, d.number())}",
        lambda: f"{x} {d.pick('+', '-', '*')} {_along(d, x)}",
        lambda: f"({x} - {_along(d, x)}) * {_along(d, x)}",
        lambda: f"{x} {d.pick('+', '*')} {d.shaped(x.dims)}",
        lambda: f"np.maximum({x}, 0)",
        lambda: d.pick("np.tanh({0})", "{0} / (1 + np.exp(-{0}))", "abs({0})", "{0} * {0}").format(x),
        lambda: f"np.{d.pick('tril', 'triu')}({x}, {d.pick(0, 0, 1, -3)})",
        lambda: f"np.where({d.pick(_along(d, x, 'bool'), d.shaped(x.dims, 'bool'))}, {x}, {d.pick(0, 0, 2)})",
        lambda: f"{x}.astype({spelt(d.pick(d.half, 'float32'))})",
        lambda: d.pick("{0}[..., 1:]", "{0}[..., ::2]", "{0}[::-1]", "{0}.mT", "{0}[..., :-1, :]").format(x),
        lambda: f"{x}.reshape(-1, {x.extent(-1)})",
        lambda: f"{x}.reshape(*{x}.shape[:-1], {d.pick(2, 4)}, -1).swapaxes(-2, -3)",
        lambda: f"np.concatenate([{x}, {d.shaped(x.dims)}], {d.pick(0, -1)})",
        lambda: f"{x}[{d.new_input([d.dim(SIDES)], 'int32', x.dims[0])}]",
    ]
    return d.add(d.pick(*forms)())


def _weights(d, dims):
    """An operand with these dimensions, which may be computed, transposed or kept in a smaller type."""
    if d.chance(0.25):
        return d.add(f"{d.shaped([*dims[:-2], dims[-1], dims[-2]])}.mT", "view")
    if d.chance(0.1):
        weights = d.new_input(dims, d.pick("int8", "uint8"))
        return d.add(f"({weights} {d.pick('& 15', '>> 4', '% 3')}) * {_along(d, weights)}")
    weights = d.shaped(dims)
    if d.chance(0.25):
        return d.add(d.pick(f"{weights} * {_along(d, weights)}", f"np.tril({weights})", f"{weights} - 1"))
    return weights


def matmul(d, x):
    require(x.ndim >= 2 and max(x.dims[-1]) <= 300)
    batch = x.dims[:-2] if d.chance(0.4) else ()
    if d.chance(0.15):
        return d.add(f"{_weights(d, [*batch, d.dim(SIDES), x.dims[-2]])} @ {x}")
    if d.chance(0.07):
        return d.add(f"{x} @ {x}.mT")
    w = _weights(d, [*batch, x.dims[-1], d.dim(SIDES)])
    forms = [f"{x} @ {w}"] * 5 + [f"np.einsum('...ik,...kj->...{d.pick('ij', 'ji')}', {x}, {w})"]
    return d.add(d.pick(*forms, f"({x}[..., None] * {w}[..., None, :, :] * 0.5).sum(-2)"))


def distances(d, x):
    require(x.ndim == 2 and max(x.dims[-1]) <= 70)
    x = d.add(f"{x}[:, :3]", "view") if d.chance(0.4) else x
    gap = f"{x}[:, None] - {d.shaped([d.dim(SIDES), x.dims[1]])}"
    x = d.add(d.pick(f"(({gap}) ** 2).sum(-1)", f"abs({gap}).{d.pick('sum', 'max')}(-1)"))
    return d.add(d.pick("{}.argmin(1)", "{}.min(1)", "np.sqrt({})", "(1 / ({} + 1)).sum(1)").format(x))


def _windows(d, x, count):
    """Windows over the last axes, with padding, strides and dilation."""
    sizes = tuple(d.pick(1, 2, 3, 3, 3, 5) for _ in range(count))
    if d.chance(0.5):
        widths = ((0, 0),) * (x.ndim - count) + tuple((n // 2, n // 2) for n in sizes)
        x = d.add(f"np.pad({x}, {widths}{d.pick('', '', '', ', mode=' + repr('edge'))})")
    strides, dilations = d.pick(":", ":", "::2"), d.pick(*[":"] * 5, "::2")
    key = ", ".join(["...", *[strides] * count, *[dilations] * count])
    return d.add(f"windows({x}, {sizes}, axis={tuple(range(-count, 0))})[{key}]", "view")


def convolution(d, x):
    require(x.ndim in (3, 4) and max(x.dims[1]) <= 33)
    image, taps = "hw"[: x.ndim - 2], "rs"[: x.ndim - 2]
    patches, filters = _windows(d, x, len(taps)), d.fixed(d.pick(1, 4, 8, 16, 16, 24, 32))
    if d.chance(0.2):
        w = d.shaped([x.dims[1], *patches.dims[x.ndim :]])
        return d.add(f"np.einsum('nc{image}{taps},c{taps}->nc{image}', {patches}, {w})")
    w = _weights(d, [filters, x.dims[1], *patches.dims[x.ndim :]])
    if d.chance(0.25):
        axes = (1, *range(x.ndim, patches.ndim)), tuple(range(1, w.ndim))
        return d.add(f"np.moveaxis(np.tensordot({patches}, {w}, {axes}), -1, 1)")
    return d.add(f"np.einsum('nc{image}{taps},fc{taps}->nf{image}', {patches}, {w})")


def pool(d, x):
    require(x.ndim >= 2)
    if d.chance(0.3):
        return d.add(f"{x}.reshape(*{x}.shape[:-1], -1, {d.pick(2, 4, 8)}).{d.pick('max', 'mean')}(-1)")
    count = d.pick(1, 2, 2)
    patches, axes = _windows(d, x, count), tuple(range(-count, 0))
    weighted = f"({patches} * {d.shaped(patches.dims[-count:])}).sum({axes})"
    return d.add(d.pick(f"{patches}.max({axes})", f"{patches}.mean({axes})", weighted))


def stencil(d, x):
    require(x.ndim >= 2)
    x = d.add(f"np.pad({x}, 1, {d.pick('constant', 'edge', 'wrap', 'reflect')!r})") if d.chance(0.4) else x
    shifts = d.random.sample([(a, b) for a in range(3) for b in range(3)], d.pick(3, 5, 9))
    parts = [":-2", "1:-1", "2:"]
    total = " + ".join(f"{x}[..., {parts[a]}, {parts[b]}]{d.pick('', '', ' * 2')}" for a, b in shifts)
    if d.chance(0.25):
        copy = d.add(f"{x}.copy()")
        return d.write(copy, f"{copy}[..., 1:-1, 1:-1] = {total}")
    return d.add(total)


def normalise(d, x):
    require(x.ndim >= 2)
    along = f"{d.pick(-1, -1, -1, 0, 1, (-2, -1))}, keepdims=True"
    match d.pick("softmax", "softmax", "log_softmax", "layer", "rms", "range"):
        case "softmax":
            powers = d.add(f"np.exp({x} - {x}.max({along}))")
            return d.add(f"{powers} / {powers}.sum({along})")
        case "log_softmax":
            top = d.add(f"{x}.max({along})")
            total = f"np.log(np.exp({x} - {top}).sum({along})) + {top}"
            return d.add(d.pick(total, f"{x} - ({total})"))
        case "layer":
            return d.add(f"({x} - {x}.mean({along})) / np.sqrt({x}.var({along}) + 0.125)")
        case "rms":
            return d.add(f"{x} / np.sqrt(({x} * {x}).mean({along}) + 0.125)")
    return d.add(f"({x} - {x}.min({along})) / ({x}.max({along}) - {x}.min({along}) + 1)")


def summarise(d, x):
    name = d.pick("sum", "sum", "mean", "max", "min", "var", "argmax")
    axis = d.pick(-1, -1, 0, 1, None, *([(-2, -1), (0, -1)] if name != "argmax" else []))
    return d.add(f"{x}.{name}({axis}{d.pick('', '', ', keepdims=True')})")


LAYERS = [*[matmul] * 5, *[convolution] * 4, *[normalise, summarise] * 2, pool, stencil, distances]
