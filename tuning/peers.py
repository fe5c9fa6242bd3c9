"""The gallery's kernels as people write them with CuPy and PyTorch. Each takes the library's module first."""


def _cupy_softmax(xp, x):
    e = xp.exp(x - x.max(1, keepdims=True))
    return e / e.sum(1, keepdims=True)


def _cupy_gelu(xp, x, bias):
    from cupyx.scipy.special import erf

    h = x + bias
    return 0.5 * h * (1 + erf(h * 0.5**0.5))


def _cupy_layer_norm(xp, x, weight, bias):
    centred = x - x.mean(1, keepdims=True)
    return centred / xp.sqrt((centred * centred).mean(1, keepdims=True) + 1e-5) * weight + bias


def _cupy_rms_norm(xp, x, residual, weight):
    h = x + residual
    return h / xp.sqrt((h * h).mean(1, keepdims=True) + 1e-6) * weight, h


def _cupy_cross_entropy(xp, logits, labels):
    peak = logits.max(1)
    return xp.log(xp.exp(logits - peak[:, None]).sum(1)) + peak - logits[xp.arange(len(labels)), labels]


def _laplacian(padded, u):
    return padded[:-2, 1:-1] + padded[2:, 1:-1] + padded[1:-1, :-2] + padded[1:-1, 2:] - 4 * u


def _torch_rms_norm(torch, x, residual, weight):
    h = x + residual
    return torch.nn.functional.rms_norm(h, h.shape[1:], weight, 1e-6), h


_BOTH = {
    "saxpy": lambda xp, a, x, y: a * x + y,
    "row_sum": lambda xp, x: x.sum(1),
    "column_sum": lambda xp, x: x.sum(0),
    "full_sum": lambda xp, x: x.sum(),
    "matmul": lambda xp, a, b: a @ b,
}

CUPY = {
    **_BOTH,
    "bias_gelu": _cupy_gelu,
    "swiglu": lambda xp, gate, up: gate / (1 + xp.exp(-gate)) * up,
    "transpose": lambda xp, a: xp.ascontiguousarray(a.T),
    "softmax": _cupy_softmax,
    "layer_norm": _cupy_layer_norm,
    "rms_norm": _cupy_rms_norm,
    "cross_entropy": _cupy_cross_entropy,
    "embedding": lambda xp, table, ids: table[ids],
    "stencil": lambda xp, u: _laplacian(xp.pad(u, 1), u),
    "matmul_bias_relu": lambda xp, a, b, bias: xp.maximum(a @ b + bias, 0),
}

# PyTorch's own fused operators wherever it has one: that is what its users would call.
TORCH = {
    **_BOTH,
    "bias_gelu": lambda torch, x, bias: torch.nn.functional.gelu(x + bias),
    "swiglu": lambda torch, gate, up: torch.nn.functional.silu(gate) * up,
    "transpose": lambda torch, a: a.t().contiguous(),
    "softmax": lambda torch, x: torch.softmax(x, 1),
    "layer_norm": lambda torch, x, weight, bias: torch.nn.functional.layer_norm(x, x.shape[1:], weight, bias),
    "rms_norm": _torch_rms_norm,
    "cross_entropy": lambda torch, x, labels: torch.nn.functional.cross_entropy(x, labels, reduction="none"),
    "embedding": lambda torch, table, ids: torch.nn.functional.embedding(ids, table),
    "stencil": lambda torch, u: _laplacian(torch.nn.functional.pad(u, (1, 1, 1, 1)), u),
    "conv2d": lambda torch, x, w: torch.nn.functional.conv2d(x, w, padding="same"),
    "matmul_bias_relu": lambda torch, a, b, bias: torch.relu(torch.addmm(bias, a, b)),
}

# Programs of several operations, which torch.compile fuses too.
FUSED = ("saxpy", "bias_gelu", "swiglu", "softmax", "layer_norm", "rms_norm", "cross_entropy", "stencil")
CONTRACTIONS = ("conv2d", "matmul", "matmul_bias_relu")


def compiled(torch, name):
    """torch.compile's version, for the shapes of its first call."""
    torch.compiler.reset()
    function = TORCH[name]
    return torch.compile(lambda *args: function(torch, *args), dynamic=False)
