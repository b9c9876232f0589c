"""The reference for batchnorm and the backward passes, against PyTorch's float64 autograd."""

import numpy as np
import pytest

from kernelserve_kernels.reference import expect

SHAPE = (3, 6, 5)


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch", reason="PyTorch is in the bench extra")


def draw(**shapes):
    rng = np.random.default_rng(0)
    return {name: rng.uniform(0.5, 2, shape) for name, shape in shapes.items()}


def assert_values(expected, **values):
    assert list(expected) == list(values)
    for name, value in values.items():
        found = expected[name].value.astype(float)
        np.testing.assert_allclose(found, value, rtol=1e-11, atol=1e-13, err_msg=name, strict=True)


def assert_autograd_agrees(torch, forward, operation, gamma_shape, **fields):
    """`forward` takes x to its normalized values. `gamma_shape` lines gamma up with them."""
    arrays = draw(x=SHAPE, dy=SHAPE)
    expected = expect(operation, **arrays, **fields)
    gamma = fields.get("gamma", np.ones(expected.get("dgamma", expected["dx"]).value.shape))
    x, gamma, beta = (torch.tensor(a, requires_grad=True) for a in (arrays["x"], gamma, gamma))
    y = forward(x) * gamma.reshape(gamma_shape) + beta.reshape(gamma_shape)
    loss = (y * torch.tensor(arrays["dy"]) + x * torch.tensor(fields.get("dsum", 0))).sum()
    gradients = [each.numpy() for each in torch.autograd.grad(loss, (x, gamma, beta))]
    assert_values(expected, **dict(zip(expected, gradients, strict=False)))


@pytest.mark.parametrize("norm", ["layer", "rms"])
@pytest.mark.parametrize(
    ("gamma_shape", "tensors"),
    [
        ((3, 1, 5), {}),
        ((3, 1, 5), {"gamma": (3, 5), "dsum": SHAPE}),
        ((1, 6, 5), {"gamma": (1, 6, 5)}),
    ],
)
def test_gradients_of_slices(torch, norm, gamma_shape, tensors):
    def forward(x):
        function = getattr(torch.nn.functional, f"{norm}_norm")
        return function(x.transpose(0, 1), (3, 5), eps=0.1).transpose(0, 1)

    fields = {"axes": (-1, 0), "epsilon": 0.1, **draw(**tensors)}
    assert_autograd_agrees(torch, forward, f"{norm}norm_backward", gamma_shape, **fields)


@pytest.mark.parametrize(
    ("axis", "groups", "gamma_shape", "tensors"), [(1, 2, (6, 1), {"gamma": 6}), (-1, 5, 5, {})]
)
def test_gradients_of_groups(torch, axis, groups, gamma_shape, tensors):
    def forward(x):
        return torch.nn.functional.group_norm(x.movedim(axis, 1), groups).movedim(1, axis)

    fields = {"groups": groups, "channel_axis": axis, **draw(**tensors)}
    assert_autograd_agrees(torch, forward, "groupnorm_backward", gamma_shape, **fields)


@pytest.mark.parametrize("log", [False, True])
def test_gradients_of_softmax(torch, log):
    def forward(x):
        return x.log_softmax(1) if log else x.softmax(1)

    assert_autograd_agrees(torch, forward, "softmax_backward", SHAPE, axes=1, log=log)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("axis", "gamma_shape"), [(1, (6, 1)), (-1, 5)])
def test_batchnorm_both_ways(torch, axis, gamma_shape, training):
    given = draw(x=SHAPE, **dict.fromkeys(("gamma", "running_mean", "running_var"), SHAPE[axis]))
    x, gamma, mean, variance = map(torch.tensor, given.values())

    def forward(x, *weights):
        x = x.movedim(axis, 1)
        y = torch.nn.functional.batch_norm(x, mean, variance, *weights, training=training)
        return y.movedim(1, axis)

    fields = {**given, "training": training, "channel_axis": axis}
    y = forward(x, gamma, -gamma).numpy()
    running = {"running_mean": mean.numpy(), "running_var": variance.numpy()} if training else {}
    assert_values(expect("batchnorm", beta=-given["gamma"], **fields), y=y, **running)
    del fields["x"]
    assert_autograd_agrees(torch, forward, "batchnorm_backward", gamma_shape, **fields)
