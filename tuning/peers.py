"""The timed programs as people write them with CuPy and PyTorch. Each takes the library's module first."""

from functools import cache, partial
from importlib.util import find_spec

from workbench.runtime.launcher.arrays import to_torch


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


def _recurrence(xp, a, b):
    """By doubling, in log n passes, as neither library has a public scan with the caller's own operator."""
    reach = 1
    while reach < a.shape[1]:
        b = xp.concatenate([b[:, :reach], a[:, reach:] * b[:, :-reach] + b[:, reach:]], 1)
        a = xp.concatenate([a[:, :reach], a[:, reach:] * a[:, :-reach]], 1)
        reach *= 2
    return b


def _cupy_embedding_backward(xp, gradient, table, ids):
    result = xp.zeros_like(table)
    xp.add.at(result, ids, gradient)
    return result


def _torch_kv_append(torch, k, v, key, value, lengths):
    sequences = torch.arange(len(k), device=k.device)
    k[sequences, :, lengths], v[sequences, :, lengths] = key, value
    return k, v


def _torch_spmv(torch, starts, columns, values, x):
    """On a GPU this is cuSPARSE."""
    shape = len(starts) - 1, len(x)
    return torch.sparse_csr_tensor(starts, columns, values, shape, check_invariants=False) @ x


def _torch_masked_sum(torch, x, lengths):
    return torch.where(torch.arange(x.shape[1], device=x.device) < lengths[:, None], x, 0).sum(1)


def _torch_mandelbrot(torch, real, imaginary):
    z = torch.zeros_like(c := torch.complex(*torch.meshgrid(real, imaginary, indexing="xy")))
    count = torch.zeros_like(z, dtype=torch.int64)
    for _ in range(1000):
        is_inside = z.abs() <= 2
        z, count = torch.where(is_inside, z * z + c, z), count + is_inside
    return count


def _attention(torch, q, k, v, is_causal=False):
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=is_causal)


def _with_back_end(name, attention, torch, *args):
    from torch.nn.attention import SDPBackend, sdpa_kernel

    with sdpa_kernel(getattr(SDPBackend, name)):
        return attention(torch, *args)


def _conv2d(torch, x, w):
    return torch.nn.functional.conv2d(x, w, padding="same")


def _torch_bias_gelu(torch, a, b, bias):
    return torch.nn.functional.gelu(torch.addmm(bias, a, b), approximate="tanh")


def _torch_decode_attention(torch, q, k, v, lengths):
    """The flash back end takes no mask. A group's heads stand as queries, so a cache is read once."""
    visible = torch.arange(k.shape[2], device=k.device) < lengths[:, None, None, None]
    groups = q.reshape(*k.shape[:2], -1, q.shape[-1])
    return torch.nn.functional.scaled_dot_product_attention(groups, k, v, visible).reshape(q.shape)


_BOTH = {
    "saxpy": lambda xp, a, x, y: a * x + y,
    "row_sum": lambda xp, x: x.sum(1),
    "column_sum": lambda xp, x: x.sum(0),
    "full_sum": lambda xp, x: x.sum(),
    "matmul": lambda xp, a, b: a @ b,
    "row_cumsum": lambda xp, x: x.cumsum(1),
    "column_cumsum": lambda xp, x: x.cumsum(0),
    "full_cumsum": lambda xp, x: x.cumsum(0),
    "linear_recurrence": _recurrence,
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
    "plain_layer_norm": _cupy_layer_norm,
    "embedding_backward": _cupy_embedding_backward,
    "masked_sum": lambda xp, x, lengths: xp.where(xp.arange(x.shape[1]) < lengths[:, None], x, 0).sum(1),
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
    "conv2d": _conv2d,
    "conv2d_float16": _conv2d,
    **dict.fromkeys(["matmul_float16", "matmul_bfloat16"], _BOTH["matmul"]),
    "matmul_bias_gelu": _torch_bias_gelu,
    "matmul_bias_relu": lambda torch, a, b, bias: torch.relu(torch.addmm(bias, a, b)),
    "plain_layer_norm": lambda torch, x, *affine: torch.nn.functional.layer_norm(x, x.shape[1:], *affine),
    "histogram": lambda torch, x: torch.bincount(x, minlength=256),
    "embedding_backward": lambda torch, gradient, table, ids: torch.ops.aten.embedding_dense_backward(
        gradient, ids, len(table), -1, False
    ),
    "kv_append": _torch_kv_append,
    "spmv": _torch_spmv,
    "masked_sum": _torch_masked_sum,
    "top_logits": lambda torch, x: torch.topk(x, 50),
    "mandelbrot": _torch_mandelbrot,
    "attention": _attention,
    "causal_attention": partial(_attention, is_causal=True),
    "decode_attention": _torch_decode_attention,
}


def _cub_scan(cupy, x):
    """CUB's own call, which works in place. `cupy.cumsum` would copy the array first."""
    from cupy.cuda import cub

    return partial(cub.device_scan, x.copy(), cub.CUPY_CUB_CUMSUM)


def _cub_histogram(cupy, x):
    """CUB's own call. `cupy.bincount` would first wait for the least and the largest byte.

    CuPy builds it with 64-bit counters only, and CUB may be faster with 32.
    """
    from cupy.cuda import cub

    return partial(cub.device_histogram, x, cupy.zeros(256, "int64"), 257)


def _cusparse_spmv(cupy, starts, columns, values, x):
    from cupyx.scipy.sparse import csr_matrix

    matrix = csr_matrix((values, columns, starts), shape=(len(starts) - 1, len(x)))
    matrix.has_canonical_format = True  # or CuPy would sort it and merge repeats, and so time less work
    return partial(matrix.dot, x)


# The mandelbrot that a CuPy user would write for speed: a loop in C, which is the only way to leave it early.
# CuPy reserves the names `n` and `i`.
_ESCAPE = """
T x = 0, y = 0;
for (count = 0; count < 1000 && x * x + y * y <= 4; ++count) {
    const T next = x * x - y * y + re;
    y = 2 * x * y + im;
    x = next;
}
"""


def _c_mandelbrot(cupy, real, imaginary):
    return partial(
        cupy.ElementwiseKernel("T re, T im", "int64 count", _ESCAPE, "escape"), real, imaginary[:, None]
    )


# NVIDIA's libraries and plain C, through CuPy: a label, and a function that sets up the call to time.
NATIVE = {
    "full_cumsum": ("cub", _cub_scan),
    "histogram": ("cub", _cub_histogram),
    "spmv": ("cusparse", _cusparse_spmv),
    "mandelbrot": ("c", _c_mandelbrot),
}

# Programs of several operations, which torch.compile fuses too.
FUSED = ("saxpy", "bias_gelu", "swiglu", "softmax", "layer_norm", "rms_norm", "cross_entropy", "stencil")
FUSED += (
    "plain_layer_norm",
    "row_cumsum",
    "column_cumsum",
    "masked_sum",
    "matmul_bias_relu",
    "matmul_bias_gelu",
)
ATTENTION = ("attention", "causal_attention")
PRODUCTS = ("matmul", "matmul_float16", "matmul_bfloat16", "matmul_bias_relu", "matmul_bias_gelu")
CONTRACTIONS = ("conv2d", "conv2d_float16", *PRODUCTS, *ATTENTION)
BACK_ENDS = {
    "flash": "FLASH_ATTENTION",
    "cudnn": "CUDNN_ATTENTION",
    "efficient": "EFFICIENT_ATTENTION",
    "math": "MATH",
}


def in_pytorch(name):
    """Each way to run a program in PyTorch, by its label. "cublas" is the product alone, with no epilogue."""
    function = TORCH[name]
    found = {"torch": function}
    if name in ATTENTION:
        found |= {label: partial(_with_back_end, each, function) for label, each in BACK_ENDS.items()}
    if name in PRODUCTS:
        found["cublas"] = lambda torch, a, b, *bias: a @ b
    if name.startswith("matmul_bias"):  # one call, with the bias and the activation in cuBLASLt's epilogue
        is_gelu = name.endswith("gelu")
        found["cublaslt"] = lambda torch, a, b, bias: torch._addmm_activation(bias, a, b, use_gelu=is_gelu)
    return found


@cache
def cuda_torch():
    """PyTorch, or None if it is missing or has no CUDA. TF32 is off, and cuDNN tries all its algorithms."""
    if not find_spec("torch"):
        return None
    import torch

    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    return torch if torch.cuda.is_available() else None


def free_memory(cupy):
    """Both libraries keep what they have freed, and the tuner's worker would find none left."""
    cupy.get_default_memory_pool().free_all_blocks()
    if torch := cuda_torch():
        torch.cuda.empty_cache()


def _set_ups(name, cupy, args):
    """For each peer, a function that sets it up and gives the call to time."""
    found = {}
    if name in CUPY:
        found["cupy"] = lambda: partial(CUPY[name], cupy, *args)
    if name in NATIVE:
        label, set_up = NATIVE[name]
        found[label] = partial(set_up, cupy, *args)
    if torch := cuda_torch():

        def on_tensors(function):
            return partial(function, *(to_torch(arg) if hasattr(arg, "shape") else arg for arg in args))

        def compiled():
            torch.compiler.reset()
            return on_tensors(torch.compile(lambda *args: TORCH[name](torch, *args), dynamic=False))

        found |= {label: partial(on_tensors, partial(f, torch)) for label, f in in_pytorch(name).items()}
        found |= {"torch.compile": compiled} if name in FUSED else {}
    return found


def calls_for(name, cupy, args):
    """The peers' calls that run here, and the errors of the others, since a library's build may lack one."""
    calls, errors = {}, {}
    for label, set_up in _set_ups(name, cupy, args).items():
        try:
            (call := set_up())()
            calls[label] = call
        except Exception as error:
            errors[label] = repr(error)[:200]
    return calls, errors
