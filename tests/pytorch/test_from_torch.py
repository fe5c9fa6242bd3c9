"""`wb.from_torch`: arguments, weights, names, errors, and the rest of a Program's interface."""

import copy
import functools
import numbers
import pickle
import runpy
import subprocess
import sys

import numpy as np
import pytest
import sympy

import workbench as wb
from workbench.api.snapshots import StateSnapshot

torch = pytest.importorskip("torch")
nn, F, assert_close = torch.nn, torch.nn.functional, torch.testing.assert_close
n = sympy.Symbol("n")


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj, self.shift = nn.Linear(8, 4), 0.5

    def forward(self, x):
        hidden = self.proj(x)
        return torch.tanh(hidden) + self.shift


@pytest.fixture(autouse=True)
def no_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def x():
    return torch.randn(6, 8)


@pytest.fixture
def traces(monkeypatch):
    """The list of PyTorch traces so far."""
    from workbench.pytorch import flat

    made, capture = [], flat.capture
    monkeypatch.setattr(
        flat, "capture", lambda *args, **named: made.append(args[0]) or capture(*args, **named)
    )
    return made


def test_results_are_of_the_arguments_library(x):
    model = Layer()
    program = wb.from_torch(model)
    assert isinstance(program, wb.Program)
    assert_close(program(x), model(x))
    with torch.enable_grad():
        assert_close(program(x.numpy()), model(x).detach().numpy())
    assert_close(program.reference(x), model(x).double().numpy(), rtol=1e-5, atol=1e-6)
    out = torch.empty(6, 4)
    assert program(x=x, out=out) is out
    assert_close(out, model(x))


def test_each_call_reads_the_module_as_it_is(x, traces):
    model = Layer()
    program = wb.from_torch(model)
    kernel = program.kernel(x)
    model.proj.weight.mul_(2)
    model.load_state_dict(Layer().state_dict())
    assert_close(program(x), model(x))
    assert len(traces) == 1

    model.proj.bias = nn.Parameter(torch.randn(4))
    assert_close(program(x), model(x))
    assert_close(kernel(x), model(x))
    for change in (
        lambda: setattr(model, "shift", 2.0),
        lambda: setattr(model, "proj", nn.Linear(8, 3, bias=False)),
        lambda: model.proj.register_forward_hook(lambda module, args, result: -result),
    ):
        change()
        assert_close(program(x), model(x))
    model.double()
    assert_close(program(x.double()), model(x.double()))


def test_a_function_reads_what_it_closes_over(x):
    scale, terms, model = torch.randn(8), [torch.randn(4)], Layer()
    program = wb.from_torch(function := lambda x: model(x * scale) + terms[0])
    names = [param.name for param in program.graph(x).params]
    assert names == ["x", "model_proj_weight", "model_proj_bias", "scale", "terms_0"]
    scale.add_(1)
    assert_close(program(x), function(x))
    scale, terms[0] = torch.randn(8), torch.randn(4)
    assert_close(program(x), function(x))


def test_converting_a_weight_does_not_read_its_value(x):
    scale = torch.randn(8).half()
    program = wb.from_torch(function := lambda x: x * scale.float() + scale.int() * scale.bool())
    assert_close(program(x), function(x))


def test_batch_norm_updates_its_statistics_and_follows_the_mode(x, traces):
    model = nn.Sequential(nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.Dropout(0.0))
    program, twin = wb.from_torch(model), copy.deepcopy(model)
    for is_training in (True, True, False, True, False):
        model.train(is_training)
        assert_close(program(x), twin.train(is_training)(x))
        assert_close(model.state_dict(), twin.state_dict())
    assert len(traces) == 2


def test_a_buffer_that_forward_assigns_is_updated(x):
    class Average(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(8))

        def forward(self, x):
            self.mean = 0.5 * self.mean + x.mean(0)
            return x - self.mean

    model, twin = Average(), Average()
    program = wb.from_torch(model)
    for _ in range(2):
        assert_close(program(x), twin(x))
    assert_close(model.mean, twin.mean)


def test_a_cache_that_forward_fills_gets_no_fake_tensor(x):
    class Cached(nn.Module):
        def __init__(self):
            super().__init__()
            self.length, self.tables, self.log = 0, {}, []

        def forward(self, x):
            if self.length != 8:
                self.length, self.tables["ramp"] = 8, torch.arange(8.0)
            self.log.append(torch.zeros_like(x))
            return x + self.tables["ramp"]

    model = Cached()
    result = wb.from_torch(model)(x)
    assert (model.length, model.tables, model.log) == (0, {}, [])
    assert_close(result, model(x))


def test_a_buffer_that_grows_with_the_inputs_length_is_a_cache(x):
    class Positions(nn.Module):
        def forward(self, x):
            if len(x) > len(self.table):
                self.table = torch.arange(len(x)).type_as(x)[:, None]
            return x * self.table[: len(x)]

    model = Positions()
    model.register_buffer("table", torch.zeros(1, 1))
    assert_close(wb.from_torch(model)(x), model(x))


@pytest.mark.parametrize("before", [None, torch.zeros(())])
def test_a_store_of_what_depends_on_the_arguments_is_refused(x, before):
    class Auxiliary(nn.Module):
        def forward(self, x):
            self.loss = x.square().mean()
            return -x

    model = Auxiliary()
    model.loss = before
    with pytest.raises(wb.ProgramError, match=r"store a tensor in 'loss'.*\n.*self.loss = x.square"):
        wb.from_torch(model)(x)
    assert model.loss is before


@pytest.mark.parametrize("count", [0, 1])
def test_a_change_to_an_arguments_items_is_refused(x, count):
    cache = [x] * count
    with pytest.raises(wb.ProgramError, match="change the items of 'cache'"):
        wb.from_torch(lambda x, cache: cache.append(x) or -x)(x, cache)
    assert len(cache) == count


def test_a_python_counter_is_refused_only_if_the_result_depends_on_it(x):
    class Counting(nn.Linear):
        calls = 0

        def forward(self, x, is_scaled):
            self.calls += 1
            return super().forward(x) * (self.calls if is_scaled else 1)

    program = wb.from_torch(model := Counting(8, 2))
    with pytest.raises(wb.ProgramError, match="changes a Python value that its result depends on"):
        program(x, True)
    counts = set()
    for _ in range(3):
        with torch.enable_grad():
            program(x, False).sum().backward()
        counts.add(model.calls)
    assert len(counts) == 1


def test_an_assignment_to_data_is_an_update(x):
    class Clipped(nn.Linear):
        def forward(self, x):
            self.weight.data = self.weight.data.clamp(-0.1, 0.1)
            return super().forward(x)

    twin = copy.deepcopy(model := Clipped(8, 2))
    assert_close(wb.from_torch(model)(x), twin(x))
    assert_close(model.weight, twin.weight)


def test_an_assignment_to_data_leaves_older_views_alone(x):
    class Binary(nn.Linear):
        def forward(self, x):
            saved, bias = self.weight.data, self.bias.detach()
            self.weight.data, self.bias.data = saved.sign(), bias * 2
            self.bias.data.add_(1)
            y = super().forward(x)
            self.weight.data = saved
            return y - bias

    twin = copy.deepcopy(model := Binary(8, 2))
    with torch.no_grad():
        assert_close(wb.from_torch(model)(x), twin(x))
    assert_close(model.state_dict(), twin.state_dict())


def test_global_hooks_and_the_default_dtype_are_followed(x):
    model, halve = Layer(), wb.from_torch(lambda i: i / 2)
    program = wb.from_torch(model)
    program(x), halve(x.long())
    with nn.modules.module.register_module_forward_hook(lambda module, args, result: -result):
        assert_close(program(x), model(x))
    assert_close(program(x), model(x))
    torch.set_default_dtype(torch.float64)
    try:
        assert_close(halve(x.long()), x.long() / 2)
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_transformer_takes_masks():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), 1).eval()
    program, x = wb.from_torch(model), torch.randn(1, 3, 4)
    for masks in ({"mask": torch.ones(3, 3).triu(1) > 0}, {"src_key_padding_mask": torch.eye(3)[2:] > 0}):
        assert_close(torch.from_numpy(program.reference(x, **masks))[:, :2].float(), model(x, **masks)[:, :2])
    assert torch.backends.mha.get_fastpath_enabled()


@pytest.mark.parametrize(
    "function",
    [
        lambda x, a: x * a if isinstance(a, float) else x,
        lambda x, a: x * a if isinstance(a, numbers.Real) else x,
        lambda x, a: torch.distributions.Normal(x, 2.0).log_prob(x * a),
        lambda x, a: (x @ x.T).fill_diagonal_(a),
        lambda x, a: print(x, f"{x.sum():.2f}") or x * a,
    ],
)
def test_everyday_python_is_traced(x, function):
    assert_close(wb.from_torch(function)(x, 1.5), function(x, 1.5))


def test_tensors_from_numpy_and_from_a_librarys_cache_are_followed(x):
    ramp, table = np.arange(8, dtype=np.float32), functools.cache(lambda: torch.ones(8))
    program = wb.from_torch(function := lambda x: x * table() + torch.from_numpy(ramp))
    for _ in range(2):
        table().add_(1)
        assert_close(program(x), function(x))
        ramp += 1


def test_a_model_that_uses_a_large_package_is_traced_once(x, traces):
    import hypothesis

    program = wb.from_torch(function := lambda x: x * 5 if callable(hypothesis.given) else x)
    assert not StateSnapshot([function]).is_complete
    for _ in range(2):
        assert_close(program(x), x * 5)
    assert len(traces) == 1


def test_a_weight_that_is_updated_may_have_no_alias(x):
    whole = torch.zeros(9)
    part = whole[1:]
    with pytest.raises(wb.ArgumentError, match="changes 'whole' in place, which shares memory with 'part'"):
        wb.from_torch(lambda x: whole.add_(1).sum() + x * part)(x)


def test_an_argument_is_changed_in_place_unless_it_is_aliased(x):
    def step(x, y):
        x[1:3] += y[:2]
        return x * y

    program, y, expected = wb.from_torch(step), torch.randn(6, 8), x.clone()
    assert_close(program(x, y), step(expected, y))
    assert_close(x, expected)
    with pytest.raises(wb.ArgumentError, match="changes 'x' in place, which shares memory with 'y'"):
        program(x, x)
    assert_close(x, expected)


def test_floats_are_run_time_values_unless_the_code_needs_them(x, traces, caplog):
    scaled = wb.from_torch(lambda x, a, *, b=1.0: x * (a + 1) / b)
    for a in (2.0, -0.5, np.float64(3)):
        assert_close(scaled(x, a), x * (a + 1))
    assert len(traces) == 1
    for b in (2.0, 4.0):
        assert_close(scaled(x, 1.0, b=b), x * 2 / b)
    assert_close(wb.from_torch(lambda x, a: x.norm(a))(x, 3.0), x.norm(3))
    assert not [record for record in caplog.records if record.levelname == "ERROR"]
    chosen = wb.from_torch(lambda x, a: x * a if a > 0 else x)
    for a in (2.0, -1.0, 3.0):
        assert_close(chosen(x, a), x * max(a, 1))


def test_other_arguments_are_constants(x):
    def total(x, dim, mask=None, keep=False):
        return (x if mask is None else x * mask).sum(dim, keepdim=keep)

    program = wb.from_torch(total)
    for args, named in [
        ((0,), {}),
        ((1, x), {}),
        (((0, 1), None, True), {}),
        ((), {"mask": -x, "dim": 0}),
    ] * 2:
        assert_close(program(x, *args, **named), total(x, *args, **named))
    kernel = program.kernel(x, 1)
    assert_close((kernel(x, 1), kernel(x, dim=1, keep=False), kernel(x)), (x.sum(1),) * 3)
    with pytest.raises(wb.ArgumentError, match="built for dim=1"):
        kernel(x, 0)
    with pytest.raises(wb.ArgumentError, match="missing a required argument: 'dim'"):
        program(x)


def test_arguments_and_results_may_be_nested(x):
    def mix(pair, *rest, **named):
        return {"sum": pair[0] + pair[1] * named["by"], "more": (rest[0], None, x.max(1))}

    args = ([x, 2 * x], -x)
    assert_close(wb.from_torch(mix)(*args, by=x), mix(*args, by=x))
    for _ in range(2):
        assert_close(wb.from_torch(torch.softmax)(x, dim=1), x.softmax(1))


def test_nested_arguments_are_taken_apart_once(x, monkeypatch):
    program = wb.from_torch(
        function := lambda batch, dims: (batch["a"] - batch["b"][0] * batch["b"][1]).sum(dims)
    )
    calls = [
        ({"a": x, "b": [-x, 2.0]}, (0,)),
        ({"b": [x, 3.0], "a": -x}, (0,)),
        ({"a": x, "b": [x, 2.0]}, (1,)),
    ]
    for call in [({"a": x, "b": [-x, 5.0]}, (0,)), *calls]:
        assert_close(program(*call), function(*call))
    monkeypatch.setattr(program, "_resolve", None)
    for call in calls:
        assert_close(program(*call), function(*call))


def test_tensors_may_be_made_in_the_function_on_any_device(x):
    program = wb.from_torch(
        lambda x: x[:2, :3].to("cuda") * torch.tensor([[1, 2, 2], [4, 5, 6.0]], device="cuda")
    )
    assert_close(program(x), x[:2, :3] * torch.tensor([[1, 2, 2], [4, 5, 6.0]]))


def test_tensors_are_named_after_variables_modules_and_operators(x):
    names = {tensor.buffer.name for tensor in wb.from_torch(Layer()).graph(x).tensors}
    assert {"hidden", "tanh"} <= names
    graph = wb.from_torch(nn.Sequential(nn.Linear(8, 4), nn.ReLU())).graph(x)
    assert [param.name for param in graph.params] == ["input", "layer0_weight", "layer0_bias"]
    assert {"layer0", "layer1"} <= {tensor.buffer.name for tensor in graph.tensors}


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: torch.linalg.qr(x)[0], r"`linalg_qr`: it needs the operator aten.linalg_qr"),
        (lambda x: F.dropout(x, 0.5), r"`dropout`: it draws random numbers"),
        (lambda x: x + torch.randn_like(x), r"`randn_like`: it draws random numbers"),
        (lambda x: x if x.sum() > 0 else -x, r"a tensor's value in Python"),
        (lambda x: x * x.max().item(), r"a tensor's value in Python"),
        (lambda x: x[x > 0].sum(), r"depends on a tensor's values"),
        (lambda x: x if x.grad is None else x.grad, r"no `.grad` to read"),
        (lambda x: x.unsqueeze_(0), r"update an argument: .* another shape"),
        (lambda x: torch.linalg.inv(x @ x.T), r"`linalg_inv`: it needs the operator aten.linalg_inv_ex"),
        (lambda x: x.view(torch.int32), r"needs the operator aten.view.dtype"),
        (lambda x: x @ x, r"RuntimeError: .*\[6, 8\]"),
    ],
)
def test_an_error_names_the_cause_and_the_users_line(x, function, message):
    with pytest.raises(wb.ProgramError, match=message) as caught:
        wb.from_torch(function)(x)
    assert caught.value.where.startswith(f"test_from_torch.py, line {function.__code__.co_firstlineno}: ")


def test_an_error_in_one_of_pytorchs_modules_names_its_line(x):
    with pytest.raises(wb.ProgramError, match=r"At dropout.py, line \d+: return F.dropout"):
        wb.from_torch(nn.Dropout())(x)


def test_a_module_on_the_meta_device_is_predicted_and_checked():
    with torch.device("meta"):
        huge, small, x = nn.Linear(2**17, 2**17), Layer(), torch.empty(64, 2**17)
    assert wb.from_torch(huge).kernel(x, target="sim:h100").predict(x).time_ms > 10
    spec = wb.spec((6, 8))
    assert "matches" in str(wb.from_torch(small).kernel(spec).check(spec))


def test_a_symbolic_kernel_serves_every_size_with_one_trace(traces):
    model = Layer()
    program = wb.from_torch(function := lambda x: model(x).reshape(-1) / x.shape[0] ** 0.5)
    kernel = program.kernel(wb.spec((n, 8)))
    program.use(kernel)
    for size in (1, 2, 33):
        x = torch.randn(size, 8)
        assert program.kernel(x) is kernel
        assert_close(program(x), function(x))
    assert len(traces) == 1


@pytest.mark.parametrize(
    ("function", "good", "bad"),
    [
        (lambda x: x.sin() if len(x.shape) and x.shape[0] > 4 else x.cos(), 5, 4),
        (lambda x: x.squeeze(), 2, 1),
    ],
)
def test_pytorchs_guards_are_preconditions(function, good, bad):
    kernel, x = wb.from_torch(function).kernel(wb.spec((n, 8))), torch.randn(good, 8)
    assert_close(kernel(x), function(x))
    with pytest.raises(wb.ArgumentError, match=f"with n = {bad}: PyTorch traced it for sizes with n"):
        kernel(torch.randn(bad, 8))


def test_a_copy_that_size_1_would_not_need_leaves_no_guard():
    function, x = lambda x: x.transpose(0, 1).contiguous().view(-1), torch.randn(1, 8)
    assert_close(wb.from_torch(function).kernel(wb.spec((n, 8)))(x), function(x))


def test_calls_that_miss_the_chosen_kernel_warn_once(x):
    program = wb.from_torch(Layer())
    program.use(program.kernel(x))
    with pytest.warns(UserWarning, match="runs the default schedule") as caught:
        program(x[:2]), program(x[:3])
    assert len(caught) == 1


@pytest.mark.usefixtures("short_survey")
def test_it_is_scheduled_tuned_and_explored_with_its_own_parameters(x):
    from workbench.ui.views.python_cell import as_cell

    model = Layer()
    program = wb.from_torch(model)
    assert "proj_weight" in str(program.schedule(x))
    assert_close(program.auto_schedule(x).build()(x), model(x))
    result = wb.tune(program, x, trials=3, progress=False)
    assert program.use(result).kernel(x) is result.best
    assert "matches" in str(result.best.check(x))
    assert_close(program(x), model(x))
    explorer = wb.explore(program, x)
    assert "args = [wb.spec((6, 8), 'float32')]\n" in as_cell(explorer.kernel, explorer._tunable)
    with pytest.raises(wb.ArgumentError, match="made for Layer"):
        wb.from_torch(torch.relu).use(result)


@pytest.mark.usefixtures("short_survey")
def test_it_is_tuned_at_several_sizes():
    model = Layer()
    program = wb.from_torch(model)
    program.use(wb.tune(program, wb.spec((n, 8)), sizes={n: [1, 64]}, trials=2, progress=False))
    x = torch.randn(63, 8)
    assert program.kernel(x).graph.sizes
    assert_close(program(x), model(x))


def test_an_exported_launcher_takes_the_weights(x, cupy, tmp_path):
    model = Layer()
    _, launcher = wb.from_torch(model).kernel(x).export(tmp_path)
    weights = {f"proj_{name}": cupy.asarray(value.numpy()) for name, value in model.proj.state_dict().items()}
    result = runpy.run_path(str(launcher))["Layer"](cupy.asarray(x.numpy()), **weights)
    assert_close(result.get(), model(x).numpy())


def test_a_pickled_graph_holds_neither_weights_nor_pytorch(x):
    assert b"torch" not in pickle.dumps(wb.from_torch(Layer()).graph(x)).replace(b"test_from_torch", b"")


def test_programs_call_each_other(x):
    inner = wb.from_torch(lambda x: F.softplus(x))
    assert_close(wb.from_torch(lambda x: inner(x) * 2)(x), F.softplus(x) * 2)
    assert_close(wb.program(lambda X: inner(X) * 2)(x), F.softplus(x) * 2)


def test_pytorch_loads_on_first_use():
    code = "import sys, workbench as wb; wb.from_torch; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
