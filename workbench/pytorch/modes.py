"""PyTorch's global modes that change what a function computes. A trace holds only for those of its call."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

# Traces are on the CPU, whose autocast differs from CUDA's. CUDA's runs these functions in float32,
_FLOAT32_ON_CUDA = """
    acos asin binary_cross_entropy_with_logits cdist cosh cosine_embedding_loss cosine_similarity
    cross_entropy cumprod cumsum dist erfinv exp expm1 group_norm hinge_embedding_loss huber_loss interpolate
    kl_div l1_loss layer_norm linalg_matrix_norm linalg_norm linalg_vector_norm log log10 log1p log2
    log_softmax logsumexp margin_ranking_loss mse_loss multi_margin_loss nll_loss norm normalize
    pairwise_distance pdist poisson_nll_loss pow prod rdiv reciprocal renorm rms_norm rpow rsqrt sinh
    smooth_l1_loss soft_margin_loss softmax softmin softplus square sum tan triplet_margin_loss
"""
# these in the narrow type,
_NARROW_ON_CUDA = "addmv addr einsum gru_cell lstm_cell mv rnn_relu_cell rnn_tanh_cell"
# these in float32 if any operand is,
_WIDEST_ON_CUDA = "bilinear cross dot grid_sample tensordot vdot"
# and leaves these alone.
_UNCAST_ON_CUDA = """
    adaptive_avg_pool3d adaptive_max_pool3d avg_pool3d fake_quantize_per_tensor_affine max_pool3d pad trace
"""
_CAST_TYPES = (torch.float16, torch.bfloat16, torch.float32)


class TorchModes(NamedTuple):
    """The modes of one call."""

    default_dtype: torch.dtype
    autocast: tuple[str, torch.dtype] | None  # the kind of device whose rules apply, and the narrow type

    @classmethod
    def of(cls, arguments: Iterable[Any]) -> "TorchModes":
        """Those that apply now. As in PyTorch, autocast for one kind of device leaves the other alone."""
        autocast = None
        if torch._C._is_any_autocast_enabled():
            devices = {"cuda" if x.is_cuda else x.device.type for x in arguments if torch.is_tensor(x)}
            for device in (
                ("cuda",) if "cuda" in devices else ("cpu",) if "cpu" in devices else ("cpu", "cuda")
            ):
                if torch.is_autocast_enabled(device):
                    autocast = device, torch.get_autocast_dtype(device)
        return cls(torch.get_default_dtype(), autocast)

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Autocast as it was at the call. A trace starts with it off, and derives gradients with it off."""
        if self.autocast is None:
            yield
            return
        device, dtype = self.autocast
        torch.set_autocast_enabled("cuda", device == "cuda")
        try:
            with torch.autocast("cpu", dtype, cache_enabled=False):
                yield
        finally:
            torch.set_autocast_enabled("cuda", False)

    def call(self, function: Callable[..., Any], name: str, args: Any, kwargs: Any) -> Any:
        """Make one PyTorch call of a trace, with the types that autocast gives it on the call's device."""
        if self.autocast is None or self.autocast[0] == "cpu" or not torch.is_autocast_enabled("cpu"):
            return function(*args, **kwargs)
        is_on = torch.is_autocast_enabled("cuda")  # the code may have turned it off for a few lines
        is_in_place = getattr(function, "__name__", "") == f"{name}_"
        if is_on and not is_in_place and (dtype := _type_on_cuda(name, self.autocast[1], (args, kwargs))):
            args, kwargs = pytree.tree_map_only(torch.Tensor, partial(_cast, dtype), (args, kwargs))
        elif is_on and name not in f"{_UNCAST_ON_CUDA} {_WIDEST_ON_CUDA}".split():
            return function(*args, **kwargs)
        with torch.autocast("cpu", enabled=False):
            return function(*args, **kwargs)


@contextmanager
def without_autocast() -> Iterator[None]:
    was_on = torch.is_autocast_enabled("cuda")
    torch.set_autocast_enabled("cuda", False)  # `torch.autocast("cuda")` warns where there is no GPU
    try:
        with torch.autocast("cpu", enabled=False):
            yield
    finally:
        torch.set_autocast_enabled("cuda", was_on)


def gradient_modes(values: Iterable[Any]) -> tuple[bool, ...]:
    """Whether autograd is on, and then whether each value requires a gradient."""
    return torch.is_grad_enabled(), *[getattr(value, "requires_grad", False) for value in values]


def _type_on_cuda(name: str, narrow: torch.dtype, operands: Any) -> torch.dtype | None:
    """The type to which CUDA's autocast converts a function's operands, where the CPU's may not."""
    if name in _WIDEST_ON_CUDA.split():
        types = {x.dtype for x in pytree.tree_leaves(operands) if torch.is_tensor(x)}
        return torch.float32 if torch.float32 in types else None
    if name in _FLOAT32_ON_CUDA.split():
        return torch.float32
    return narrow if name in _NARROW_ON_CUDA.split() else None


def _cast(dtype: torch.dtype, x: torch.Tensor) -> torch.Tensor:
    return x.to(dtype) if x.dtype in _CAST_TYPES else x
