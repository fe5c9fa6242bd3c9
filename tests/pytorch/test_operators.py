"""The operator table where PyTorch's own samples do not reach: forms, symbolic sizes, edges and errors."""

import math

import numpy as np
import pytest
import sympy

import workbench as wb

torch = pytest.importorskip("torch")
F = torch.nn.functional

from tests.support.op_samples import assert_same, compare  # noqa: E402


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def body(function, *shapes):
    """The text of a function's one tensor."""
    (tensor,) = wb.from_torch(function).graph(*map(wb.spec, shapes)).tensors
    return str(tensor.body)


def test_a_convolution_tests_only_the_edges_that_it_can_cross():
    text = body(lambda X, W, B: F.conv2d(X, W, B, 2, (1, 0)), (2, 3, 8, 8), (4, 3, 3, 3), (4,))
    assert text.startswith("sum(where(") and text.endswith("* W[f, c, r, s], c, r, s) + B[f]")
    assert text.count(">=") == 1 and "<" not in text
    assert "where" not in body(lambda X, W: F.conv2d(X, W), (2, 3, 8, 8), (4, 3, 3, 3))


def test_a_transposed_convolution_tests_the_stride_only_if_it_has_one():
    shapes = (2, 3, 8), (3, 4, 3)
    assert "% 2 == 0" in body(lambda X, W: F.conv_transpose1d(X, W, stride=2), *shapes)
    assert "%" not in body(lambda X, W: F.conv_transpose1d(X, W), *shapes)


def test_pooling_drops_the_positions_that_nothing_uses():
    assert body(lambda X: F.max_pool2d(X, 2), (2, 3, 8, 8)).startswith("max(X[n, c, ")


@pytest.mark.parametrize(
    "function",
    [
        lambda X: F.instance_norm(X),
        lambda X: F.interpolate(X, scale_factor=1.5, mode="bicubic"),
        lambda X: F.pad(X, (1, 2, 3, 0), mode="reflect"),
        lambda X: F.adaptive_max_pool2d(X, 3),
    ],
)
def test_reads_are_proved_in_range_and_keep_the_batch_apart(function):
    graph = wb.from_torch(function).graph(wb.spec((2, 3, 8, 8)))
    assert "checked" not in repr(graph)
    assert all(tensor.buffer.static_shape[:2] == (2, 3) for tensor in graph.tensors)


def test_a_trace_leaves_pytorchs_decompositions_as_they_were():
    operators = torch.ops.aten.upsample_nearest2d.vec, torch.ops.aten.instance_norm.default
    before = [dict(operator.py_kernels) for operator in operators]
    with pytest.raises(wb.Error):
        wb.from_torch(lambda X: X.item())(random(1))
    assert before[0] and [operator.py_kernels for operator in operators] == before


W, GAIN = random(4, 2, 3, 3), random(4)
OF_ANY_SIZE = {
    "convolution": lambda X: F.conv2d(X, W, GAIN, stride=2, padding=1, groups=2),
    "transposed": lambda X: F.conv_transpose2d(X, W, stride=2, output_padding=1),
    "max pool": lambda X: F.max_pool2d(X, 3, 2, 1, ceil_mode=True, return_indices=True),
    "average pool": lambda X: F.avg_pool2d(X, 3, 2, 1, count_include_pad=False),
    "adaptive pool": lambda X: (F.adaptive_avg_pool2d(X, (3, 1)), F.adaptive_max_pool2d(X, (1, 2))),
    "norms": lambda X: (F.group_norm(X, 2, GAIN), F.batch_norm(X, None, None, training=True), X.std(2)),
    "attention": lambda X: F.scaled_dot_product_attention(X, X, X, is_causal=True),
    "upsampling": lambda X: (F.interpolate(X, scale_factor=2), F.interpolate(X, (9, 4), mode="bilinear")),
    "nearest": lambda X: F.interpolate(X, (9, 4), mode="nearest-exact"),
    "padding": lambda X: [F.pad(X, (1, 0, 2, 1), mode) for mode in ("constant", "reflect", "replicate")],
    "views": lambda X: (X[:, :, 1:-1].flatten(1), X.roll(2, 2), X.unfold(2, 2, 2), X.repeat(2, 1, 1, 1)),
    "assignment": lambda X: X.slice_scatter(X[:, :, -2:] * 2, 2, -2).select_scatter(X[:, :, 0], 2, -1),
    "ranges": lambda X: X.tril() + torch.arange(X.shape[2])[:, None] + torch.ones(X.shape[0], 1, 1, 1),
}


@pytest.mark.parametrize("name", OF_ANY_SIZE)
def test_one_kernel_serves_every_size(name):
    function, (n, h) = OF_ANY_SIZE[name], sympy.symbols("n h")
    kernel = wb.from_torch(function).kernel(wb.spec((n, 4, h, 5)))
    for x in (random(2, 4, 7, 5), random(3, 4, 4, 5)):
        assert_same(*(torch.utils._pytree.tree_leaves(f(x)) for f in (kernel, function)))


WITH_GRADIENTS = {
    "nothing but -inf": (
        lambda X: F.max_pool1d(X, 3, 1, 1, 2, return_indices=True),
        torch.full((1, 1, 6), -math.inf),
    ),
    # In float32, 41 * (2 / 82) is just below 1.
    "rounded nearest": (lambda X: F.interpolate(X, size=82), random(1, 1, 2)),
    "shared heads": (
        lambda Q, K, V: F.scaled_dot_product_attention(Q, K, V, enable_gqa=True),
        *(random(1, 4, 3, 8), random(1, 2, 5, 8), random(1, 2, 5, 8) + 1),
    ),
    "narrow values": (
        lambda Q, K, V: F.scaled_dot_product_attention(Q, K, V, Q.detach()[0, :, :5] > 0),
        *(random(2, 3, 8), random(1, 5, 8), random(1, 5, 4)),
    ),
    "masked out row": (
        lambda X: F.scaled_dot_product_attention(X, X, X, torch.ones(3, 3).tril(-1).bool()),
        random(1, 2, 3, 4),
    ),
    "picked": (lambda X: X.gather(1, X.argmax(1, keepdim=True)) * X.min(0).values, random(3, 4)),
}


@pytest.mark.parametrize("name", WITH_GRADIENTS)
def test_edges_agree_with_pytorch(name):
    function, *tensors = WITH_GRADIENTS[name]
    compare(function, [x.clone().requires_grad_() for x in tensors], with_gradients=True)


ATTENTIONS = {
    "causal": lambda Q, K: F.scaled_dot_product_attention(Q, K, K, is_causal=True, enable_gqa=True),
    "masked": lambda Q, K: F.scaled_dot_product_attention(Q, Q, Q, K[0, 0, :, :1] > 0),
    "no batch": lambda Q, K: F.scaled_dot_product_attention(Q[0], Q[1], Q[1]),
    "narrow values": lambda Q, K: F.scaled_dot_product_attention(Q, K[:1, :1], K[:1, 1:, :, :32]),
    "by hand": lambda Q, K: torch.softmax(Q @ K[:, :1].mT, -1) @ K[:, 1:],
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_is_one_launch_on_tensor_cores(name):
    specs = wb.spec((2, 32, 512, 64), "bfloat16"), wb.spec((2, 2, 512, 64), "bfloat16")
    source = wb.from_torch(ATTENTIONS[name]).kernel(*specs, target="sim:h100").source
    assert source.count("__global__") == 1 and "mma" in source


def test_types_promote_as_in_pytorch_and_not_as_in_numpy():
    def mixed(half, whole, byte, wide):
        return half * whole, whole / 2, whole * 0.5, byte + (-1), half + wide, byte.sqrt(), byte.sum()

    whole = torch.arange(4)
    compare(mixed, [random(4).half(), whole, whole.byte(), torch.tensor(2.0, dtype=torch.float64)])


def test_statistics_of_16_bit_floats_neither_overflow_nor_round():
    x = (random(2, 64) * 300 + 1000).half()
    compare(lambda X: (F.layer_norm(X, [64]), X.norm(dim=1), X.std(1)), [x])


@pytest.mark.parametrize("bad", [-1, 4])
@pytest.mark.parametrize(
    "function",
    [
        lambda X, ids: F.embedding(ids, X),
        lambda X, ids: X.index_select(1, ids),
        lambda X, ids: X.gather(1, ids[:, None]),
        lambda X, ids: X.scatter(1, ids[:, None], 1.0),
        lambda X, ids: F.nll_loss(X, ids),
    ],
)
def test_an_index_that_pytorch_rejects_is_an_error(function, bad):
    with pytest.raises(wb.Error, match="index"):
        wb.from_torch(function)(np.zeros((4, 4), np.float32), np.array([0, 1, bad, 2]))


@pytest.mark.parametrize(
    "function, reason",
    [
        (lambda X: X.repeat(1, 2000).sort(), "order of 8000"),
        (lambda X: X.put(X.long(), X[0]), "16"),
        (lambda X: X.index_copy(0, X[0], X), "integer"),
        (lambda X: torch.segment_reduce(X, "median", lengths=X[0].long()), "no such"),
        (lambda X: X.index_put((X[0] > 0, X[0].long()), X[0]), "mask beside"),
        (
            lambda X: X[0].index_reduce(0, X.long().repeat(9, 99).ravel(), X.repeat(9, 99).ravel(), "prod"),
            "atomic",
        ),
        (lambda X: F.interpolate(X[None, None].byte(), 9, mode="bilinear"), "fixed point"),
        (lambda X: torch.ops.aten.upsample_nearest1d(X[None], [20], 2.0), "does not give 20"),
    ],
)
def test_what_cannot_be_honoured_is_refused_at_the_users_line(function, reason):
    with pytest.raises(wb.ProgramError, match=reason) as caught:
        wb.from_torch(function)(random(4, 4))
    assert "test_operators.py" in caught.value.where
