"""The differentiable functions, and the warning of the client's own calls."""

import asyncio
import inspect
import warnings
from functools import partial

import pytest

from kernelserve import AsyncClient, Client, InvalidRequest, SoftmaxRequest, lazy

torch = pytest.importorskip("torch", reason="torch is in the bench extra")
kt = pytest.importorskip("kernelserve.torch")
F = torch.nn.functional

ROWS, IMAGES, WEIGHTS = (3, 4), (2, 4, 2, 2), (4,)
MEAN, VAR = torch.tensor([[0.5, -1, 0, 2], [1, 2, 0.5, 3]], dtype=torch.float64)


@pytest.fixture(autouse=True)
def same_numbers_and_no_warning():
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        yield


def leaves(*shapes, dtype=torch.float64):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


# Ours, PyTorch's, and the shapes of their arguments.
CASES = {
    "layernorm": (
        lambda ks, x, g, b: kt.layernorm(ks, x, g, b, -1, 0.1),
        lambda x, g, b: F.layer_norm(x, WEIGHTS, g, b, 0.1),
        (ROWS, WEIGHTS, WEIGHTS),
    ),
    "layernorm with a residual": (
        lambda ks, x, g, b, r: kt.layernorm(ks, x, g, b, residual=r),
        lambda x, g, b, r: (F.layer_norm(x + r, WEIGHTS, g, b), x + r),
        (ROWS, WEIGHTS, WEIGHTS, ROWS),
    ),
    "layernorm with beta shaped unlike gamma": (
        kt.layernorm,
        lambda x, g, b: F.layer_norm(x, WEIGHTS, g) + b,
        (ROWS, WEIGHTS, ROWS),
    ),
    "rmsnorm": (
        lambda ks, x, g: kt.rmsnorm(ks, x, g, -1, 0.1),
        lambda x, g: F.rms_norm(x, WEIGHTS, g, 0.1),
        (ROWS, WEIGHTS),
    ),
    "rmsnorm with a residual": (
        lambda ks, x, r: kt.rmsnorm(ks, x, residual=r),
        lambda x, r: (F.rms_norm(x + r, WEIGHTS, eps=1e-5), x + r),
        (ROWS, ROWS),
    ),
    "groupnorm": (
        lambda ks, x, g, b: kt.groupnorm(ks, x, 2, g, b, 0.1),
        lambda x, g, b: F.group_norm(x, 2, g, b, 0.1),
        (IMAGES, WEIGHTS, WEIGHTS),
    ),
    "batchnorm": (
        lambda ks, x, g, b: kt.batchnorm(ks, x, g, b, MEAN.clone(), VAR.clone(), epsilon=0.1),
        lambda x, g, b: F.batch_norm(x, None, None, g, b, True, eps=0.1),
        (IMAGES, WEIGHTS, WEIGHTS),
    ),
    "batchnorm by running statistics": (
        lambda ks, x, g, b: kt.batchnorm(ks, x, g, b, MEAN, VAR, False),
        lambda x, g, b: F.batch_norm(x, MEAN, VAR, g, b),
        (IMAGES, WEIGHTS, WEIGHTS),
    ),
    "softmax": (kt.softmax, lambda x: x.softmax(-1), (ROWS,)),
    "log-softmax": (partial(kt.softmax, log=True), lambda x: x.log_softmax(-1), (ROWS,)),
}
each_case = pytest.mark.parametrize(("ours", "theirs", "shapes"), CASES.values(), ids=CASES)


def assert_same_gradients(ours, theirs, inputs):
    """Both the results, and the gradients of one random function of them."""
    ours, theirs = (torch.stack(y) if isinstance(y, tuple) else y for y in (ours, theirs))
    torch.testing.assert_close(ours, theirs)
    dy = torch.randn_like(theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, dy) for y in (ours, theirs)))


@each_case
def test_gradcheck(cpu_ks, ours, theirs, shapes):
    inputs = leaves(*shapes)
    torch.testing.assert_close(ours(cpu_ks, *inputs), theirs(*inputs))
    assert torch.autograd.gradcheck(partial(ours, cpu_ks), inputs)


@each_case
def test_inputs_need_not_be_contiguous(cpu_ks, ours, theirs, shapes):
    inputs = leaves(*((*shape, 2) for shape in shapes))
    views = [each[..., 1] for each in inputs]
    assert_same_gradients(ours(cpu_ks, *views), theirs(*views), inputs)


@each_case
def test_any_one_input_may_be_the_only_one_not_frozen(cpu_ks, ours, theirs, shapes):
    for free in range(len(shapes)):
        inputs = [each.requires_grad_(at == free) for at, each in enumerate(leaves(*shapes))]
        assert_same_gradients(ours(cpu_ks, *inputs), theirs(*inputs), inputs[free])


@each_case
def test_a_second_derivative_is_refused(cpu_ks, ours, theirs, shapes):
    x, *others = leaves(*shapes)
    y = ours(cpu_ks, x, *others)
    # dy is a constant, and the cube gives dx a graph even if ours were to leave none.
    loss = (y[0] if isinstance(y, tuple) else y).sum() + x.pow(3).sum()
    (dx,) = torch.autograd.grad(loss, x, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(dx.sum(), x)


@pytest.mark.parametrize("name", sorted(set(kt.__all__) - {"offload"}))
def test_the_arguments_are_the_clients(name):
    def positional(function):
        parameters = list(inspect.signature(function).parameters.values())[1:]
        return [(p.name, p.default) for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]

    assert positional(getattr(kt, name)) == positional(getattr(Client, name))


def test_statistics_come_without_a_gradient(cpu_ks):
    inputs = x, gamma, beta, residual = leaves(ROWS, WEIGHTS, WEIGHTS, ROWS)
    y, mean, inv_std, total = kt.layernorm(cpu_ks, x, gamma, beta, stats=True, residual=residual)
    var, wanted_mean = torch.var_mean(wanted := x + residual, -1, correction=0)
    torch.testing.assert_close((mean, inv_std), (wanted_mean, (var + 1e-5).rsqrt()))
    assert (mean.requires_grad, inv_std.requires_grad) == (False, False)
    assert_same_gradients((y, total), (F.layer_norm(wanted, WEIGHTS, gamma, beta), wanted), inputs)


def test_a_narrow_branch_joins_a_wide_residual_stream(cpu_ks):
    inputs = x, residual = (*leaves(ROWS, dtype=torch.bfloat16), *leaves(ROWS, dtype=torch.float32))
    with torch.autocast("cpu", torch.bfloat16):
        ours = kt.layernorm(cpu_ks, x, residual=residual)
    assert_same_gradients(ours, (F.layer_norm(x + residual, WEIGHTS), x + residual), inputs)


def test_the_input_of_softmax_may_be_changed_in_place(cpu_ks):
    def block(softmax):
        hidden = x * 2
        return hidden.add_(softmax(hidden))

    inputs = (x,) = leaves(ROWS)
    assert_same_gradients(block(partial(kt.softmax, cpu_ks)), block(torch.nn.Softmax(-1)), inputs)


def test_out_dtype_is_that_of_y_alone(cpu_ks):
    (x,) = leaves(ROWS)
    y, dy = kt.softmax(cpu_ks, x, out_dtype=torch.float32), torch.randn(ROWS)
    assert y.dtype == torch.float32
    found, wanted = (torch.autograd.grad(each, x, dy) for each in (y, x.softmax(-1)))
    torch.testing.assert_close(found, wanted, rtol=0, atol=1e-13)


def test_running_statistics_change_in_place_but_not_for_an_earlier_call(cpu_ks):
    inputs = x, gamma, beta = leaves(IMAGES, WEIGHTS, WEIGHTS)
    ours, theirs = (MEAN.clone(), VAR.clone()), (MEAN.clone(), VAR.clone())
    earlier = kt.batchnorm(cpu_ks, x, gamma, beta, *ours, training=False)
    y = kt.batchnorm(cpu_ks, x, gamma, beta, *ours, momentum=0.3)
    torch.testing.assert_close(y, F.batch_norm(x, *theirs, gamma, beta, True, 0.3))
    torch.testing.assert_close(ours, theirs)
    assert_same_gradients(earlier, F.batch_norm(x, MEAN, VAR, gamma, beta), inputs)


@pytest.mark.parametrize("name", ["groupnorm", "batchnorm"])
@pytest.mark.parametrize(
    ("shape", "layout"), [(IMAGES, torch.channels_last), ((*IMAGES, 2), torch.channels_last_3d)]
)
def test_channels_last_is_sent_and_returned_as_it_lies(cpu_ks, monkeypatch, name, shape, layout):
    ours, theirs, _ = CASES[name]
    x, *weights = leaves(shape, WEIGHTS, WEIGHTS)
    x, sent, run = x.contiguous(memory_format=layout), [], cpu_ks.run
    monkeypatch.setattr(cpu_ks, "run", lambda request: sent.append(request) or run(request))
    y = ours(cpu_ks, x, *weights)
    assert y.is_contiguous(memory_format=layout)
    assert_same_gradients(y.relu_(), theirs(x, *weights).relu_(), [x, *weights])
    assert [request.x.source.ctypes.data for request in sent] == [x.data_ptr()] * 2


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("post", "relu", "post has no backward"),
        ("quantize", torch.int8, "quantize has no backward"),
        ("keep", True, "keep would leave"),
        ("x", [1.0, 2.0], "x: expected a torch tensor"),
        ("gamma", MEAN.numpy(), "gamma: expected a torch tensor"),
        ("running_mean", MEAN.clone().requires_grad_(), "running_mean has no gradient"),
    ],
)
def test_what_cannot_be_differentiated_is_refused(cpu_ks, field, value, cause):
    function = kt.layernorm if field == "quantize" else kt.batchnorm
    with pytest.raises(InvalidRequest, match=cause) as caught:
        function(cpu_ks, **{"x": torch.ones(ROWS), field: value})
    assert caught.value.field == field


def test_only_a_client_will_do(cpu_ks, cpu_url):
    for ks in AsyncClient(cpu_url), cpu_ks.batch(), cpu_url:
        with pytest.raises(InvalidRequest, match="ks: expected a Client"):
            kt.softmax(ks, torch.ones(ROWS))
        with pytest.raises(InvalidRequest, match="ks: expected a Client"):
            kt.offload(torch.nn.ReLU(), ks)


@pytest.mark.parametrize(
    "call",
    [
        lambda ks, x: ks.softmax(x),
        lambda ks, x: ks.layernorm(x.detach(), x[0], x[0].detach()),
        lambda ks, x: ks.run(SoftmaxRequest(x=x)),
        lambda ks, x: ks.batch().softmax(x),
        lambda ks, x: ks.put(x).free(),
        lambda ks, x: lazy(x.detach()) + x,
    ],
)
def test_the_clients_own_calls_warn_of_a_lost_gradient(cpu_ks, no_collector, call):
    (x,) = leaves(ROWS)
    with pytest.warns(UserWarning, match=r"kernelserve\.torch") as caught:
        call(cpu_ks, x)
    assert [(w.filename, w.lineno) for w in caught] == [(__file__, call.__code__.co_firstlineno)]
    # The fixture makes any warning from here on an error.
    call(cpu_ks, x.detach())
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            call(cpu_ks, x)


def test_an_awaited_call_warns_too(cpu_url, no_collector):
    async def call():
        async with AsyncClient(cpu_url) as ks:
            return await ks.softmax(*leaves(ROWS))

    with pytest.warns(UserWarning, match=r"kernelserve\.torch") as caught:
        assert not asyncio.run(call()).requires_grad
    assert [warning.filename for warning in caught] == [__file__]
