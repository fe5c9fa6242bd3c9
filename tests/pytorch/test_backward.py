"""Gradients of `wb.from_torch`, and the backward program that gives them."""

import copy

import pytest

import workbench as wb
from tests.support import fake_torch

torch = pytest.importorskip("torch")
nn, F, assert_close = torch.nn, torch.nn.functional, torch.testing.assert_close

from torch._subclasses.fake_tensor import FakeTensorMode  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(6, 8, requires_grad=True)


def gradients(function, args, leaves):
    results = function(*args)
    results = results if isinstance(results, tuple) else (results,)
    loss = sum(result.sin().sum() for result in results if result.requires_grad)
    return torch.autograd.grad(loss, leaves, allow_unused=True)


def assert_same_gradients(function, args, leaves):
    assert_close(gradients(wb.from_torch(function), args, leaves), gradients(function, args, leaves))


def test_training_takes_the_same_steps_as_in_pytorch(x):
    model = nn.Sequential(nn.Linear(8, 5, bias=False), nn.BatchNorm1d(5), nn.GELU(), nn.Linear(5, 3))
    twin = copy.deepcopy(model)
    for module, function in ((model, wb.from_torch(model)), (twin, twin)):
        optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            function(x.detach()).square().mean().backward()
            optimizer.step()
    assert_close(model.state_dict(), twin.state_dict())


def test_several_results_closures_scalars_and_unused_inputs(x):
    scale, unused = torch.randn(8, requires_grad=True), torch.randn(8, requires_grad=True)

    def function(x, a, other):
        with torch.no_grad():
            frozen = other * x
        return (x * scale * a).softmax(1), x.argmax(1), x.tanh() + frozen

    assert_same_gradients(function, (x, 1.5, unused), (x, scale, unused))


def test_a_result_that_has_no_gradient_asks_for_none(x):
    def function(x):
        return (x > 0).float().mean(), x.exp(), x.detach().sum()

    assert [result.requires_grad for result in wb.from_torch(function)(x)] == [False, True, False]
    assert_same_gradients(function, (x,), (x,))


def test_an_unused_result_takes_no_part_in_gradients(x):
    first, second, ids = nn.Linear(8, 2), nn.Linear(8, 2), torch.tensor([0, 0])
    program = wb.from_torch(function := lambda x: (second(x.sqrt()), x.detach(), first(x), x[ids]))
    leaves = (x, first.weight, second.weight)
    ours, theirs = (
        torch.autograd.grad(f(x)[2].sum(), leaves, allow_unused=True) for f in (program, function)
    )
    assert_close(ours, theirs)
    assert ours[2] is None
    assert_close(program.backward((None, None, torch.ones(6, 2), None), x, wrt="x"), theirs[:1])


def test_code_that_asks_about_gradients_gets_the_calls_answer(x):
    def function(x):
        y = x * (2 if x.requires_grad else 3) + torch.is_grad_enabled()
        if y.requires_grad:
            y.register_hook(torch.neg)
        return y.sin()

    program = wb.from_torch(function)
    for is_on, given in [(True, x), (True, x.detach()), (False, x), (True, x)]:
        with torch.set_grad_enabled(is_on):
            assert_close(program(given), function(given))
    assert_close(gradients(program, (x,), (x,)), gradients(function, (x,), (x,)))


def test_a_float_that_only_the_gradient_needs_becomes_a_constant(x):
    program = wb.from_torch(function := lambda x, a: x.pow(a))
    program(x.detach(), 2.0)
    for a in (2.0, 3.0):
        assert_close(gradients(program, (x, a), (x,)), gradients(function, (x, a), (x,)))
    assert_close(wb.from_torch(function).backward(torch.ones(6, 8), x, 2.0), (2 * x,))


def test_a_call_may_be_checkpointed(x):
    def checkpointed(function):
        return lambda x: checkpoint(function, x, use_reentrant=False)

    program = checkpointed(wb.from_torch(checkpointed(torch.exp)))
    assert_close(gradients(program, (x,), (x,)), gradients(torch.exp, (x,), (x,)))


def test_autocast_is_followed(x):
    model = nn.Sequential(nn.Linear(8, 4), nn.Tanh())
    program = wb.from_torch(model)
    for is_on in (False, True, False):
        found = []
        for function in (program, model):
            with torch.autocast("cpu", torch.bfloat16, enabled=is_on):
                y = function(x)
            found.append((y, torch.autograd.grad(y.sum(), (x, model[0].weight))))
        assert_close(*found, rtol=0.03, atol=0.03)


def test_cudas_autocast_has_cudas_types():
    def function(x):
        y = x @ x
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            wide = x @ x
        cube = y.view(1, 1, 4, 4)
        results = y, y + 1, y.softmax(1), y.sum(), y**2, 1 / y, y.mean(), y.norm(), y.clone().exp_(), wide
        v = x.mean(0)
        results += x.mv(v), x.addr(v, v), torch.einsum("ij,ij->ij", x, x), y.mean(0).dot(v)
        results += torch.tensordot(x, y, 1), torch.tensordot(y, y, 1), F.bilinear(x, y, x.expand(2, 4, 4))
        results += torch.rnn_tanh_cell(x, x, x, x), x.clone().addr_(v, v)
        return *results, F.layer_norm(y, (4,)), F.normalize(y), F.avg_pool3d(cube, 1), F.mse_loss(y, y)

    torch.set_autocast_enabled("cuda", True)
    try:
        outputs = wb.from_torch(function).graph(wb.spec((4, 4))).outputs
        on_cpu = wb.from_torch(lambda x: x @ x)(torch.eye(4))
        with FakeTensorMode():
            expected = function(torch.empty(4, 4, device="cuda"))
    finally:
        torch.set_autocast_enabled("cuda", False)
    assert [f"torch.{y.dtype.name}" for y in outputs] == [str(y.dtype) for y in expected]
    assert on_cpu.dtype == torch.float32


def test_training_on_a_gpu_repeats_cached_launches(x, fake_gpu, monkeypatch):
    model = nn.Sequential(nn.Linear(8, 4, bias=False), nn.BatchNorm1d(4))
    program, expected = wb.from_torch(model), gradients(copy.deepcopy(model), (x,), (x,))
    fake_torch.pass_off_cpu_tensors_as_cuda_ones(monkeypatch)
    assert_close(gradients(program, (x,), (x,)), expected)
    monkeypatch.setattr(wb.Kernel, "run", None)  # only a call that no cache has seen gets there
    assert_close(gradients(program, (x,), (x,)), expected)
    assert fake_gpu.launches and model[1].num_batches_tracked == 2


def test_tied_weights_add_their_gradients(x):
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    model[2].weight = model[0].weight
    assert_same_gradients(model, (x,), (x, *model.parameters()))


def test_a_custom_backward_is_followed(x):
    class StraightThrough(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.round())
        backward = staticmethod(lambda ctx, grad: 2 * grad)

    assert_same_gradients(lambda x: StraightThrough.apply(x) * x, (x,), (x,))
    with pytest.raises(wb.ProgramError, match="Function gets it from outside"):
        wb.from_torch(lambda y: StraightThrough.apply(x) * y)(x.detach()).sum().backward()


def test_the_backward_pass_is_that_of_the_forward_calls_mode(x):
    model = nn.BatchNorm1d(8)
    expected = gradients(copy.deepcopy(model), (x,), (x,))
    result = wb.from_torch(model)(x)
    model.eval()
    assert_close(torch.autograd.grad(result.sin().sum(), x), expected)


def test_an_input_that_changes_before_the_backward_pass_is_noticed(x):
    y = x * 2
    result = wb.from_torch(torch.sin)(y)
    y.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_no_grad_derives_nothing(x):
    program = wb.from_torch(nn.Linear(8, 4))
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert not program(x).requires_grad
    assert "backward" not in vars(program)
    assert program(x).requires_grad


def test_the_backward_program_is_a_program(x):
    model, grad = nn.Linear(8, 4), torch.randn(6, 4)
    backward = wb.from_torch(model).backward
    assert isinstance(backward, wb.Program)
    assert [out.name for out in backward.graph(grad, x).outputs] == ["grad_input", "grad_weight", "grad_bias"]
    expected = torch.autograd.grad(model(x), (x, model.weight, model.bias), grad)
    assert_close(backward(grad, x), expected)
    assert_close(backward(grad, x.detach()), expected[1:])
    assert_close(backward(grad, x, wrt=["bias", "input"]), (expected[2], expected[0]))
    assert "matches" in str(backward.kernel(grad, x).check(grad, x))
    with pytest.raises(wb.ArgumentError, match="did you mean 'weight'"):
        backward(grad, x, wrt="weigt")
    with pytest.raises(wb.ArgumentError, match=r"results have the shapes \[\(6, 4\)\]"):
        backward(x, x)


@pytest.mark.usefixtures("short_survey")
def test_training_runs_the_chosen_kernels_even_if_they_give_more_gradients(x, monkeypatch):
    model, specs = nn.Linear(8, 4), (wb.spec((6, 4)), wb.spec((6, 8)))
    program = wb.from_torch(model)
    program(x.detach()).sum().backward()
    forward, backward = (
        program.auto_schedule(x).build(),
        wb.tune(program.backward, *specs, wrt=["bias", "weight", "input"], trials=2).best,
    )
    program.use(forward).backward.use(backward)
    ran, run = [], wb.Kernel.run
    monkeypatch.setattr(wb.Kernel, "run", lambda kernel, *args: ran.append(kernel) or run(kernel, *args))
    for given in (x, x.detach()):
        assert_close(gradients(program, (given,), model.weight), gradients(model, (given,), model.weight))
    assert ran == [forward, backward] * 2


def test_a_gradient_is_refused_only_when_it_is_asked_for(x):
    first, second = nn.Linear(8, 8), nn.Linear(8, 2)

    def model(x):
        return second(first(x).exp().digamma())

    program, x = wb.from_torch(model), x.detach()
    result = program(x)
    assert_close(result, model(x))
    with pytest.raises(wb.ProgramError, match=r"differentiate `digamma`: .*polygamma.*\nAt test_backward.py"):
        result.sum().backward()
    first.requires_grad_(False)
    assert_close(gradients(program, (x,), second.weight), gradients(model, (x,), second.weight))


def test_an_argument_that_has_no_part_in_gradients_may_be_updated(x):
    def function(x, mean, variance):
        return F.batch_norm(x, mean, variance, training=True)

    ours, theirs = ((x, torch.zeros(8), torch.ones(8)) for _ in range(2))
    assert_close(gradients(wb.from_torch(function), ours, (x,)), gradients(function, theirs, (x,)))
    assert_close(ours, theirs)


def test_state_that_would_carry_a_gradient_to_the_next_call_is_refused(x):
    class Recurrent(nn.Module):
        def forward(self, x, keep):
            y = torch.tanh(self.state + x)
            self.state = keep(y)
            return y

    model = Recurrent()
    model.state = torch.zeros(6, 8)
    with pytest.raises(wb.ArgumentError, match=r"changes 'state' in place.*\n.*detach"):
        wb.from_torch(model)(x, torch.clone)
    assert_close(wb.from_torch(model)(x, torch.detach), x.tanh())
    assert_close(model.state, x.tanh())


def test_what_autograd_cannot_record_is_refused(x):
    with pytest.raises(wb.ArgumentError, match="changes 'input' in place"):
        wb.from_torch(nn.ReLU(inplace=True))(x * 1)
    total = torch.zeros(6, 8)
    with pytest.raises(wb.ArgumentError, match="changes 'total' in place"):
        wb.from_torch(lambda x, total: total.add_(x))(x, total)
    assert not total.any()
    with pytest.raises(wb.ArgumentError, match="`out` cannot record"):
        wb.from_torch(torch.sin)(x, out=torch.empty(6, 8))
    with pytest.raises(wb.ArgumentError, match="no gradient of its own"):
        torch.autograd.grad(wb.from_torch(torch.sin)(x).sum(), x, create_graph=True)
