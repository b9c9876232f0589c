"""Models after `offload`, beside their twins in plain PyTorch."""

import pickle
from copy import deepcopy
from functools import partial

import pytest

from kernelserve import Client, InvalidRequest

torch = pytest.importorskip("torch", reason="torch is in the bench extra")
offload = pytest.importorskip("kernelserve.torch").offload
nn = torch.nn

ROWS, IMAGES = (3, 4), (2, 4, 2, 2)
WIDTH, CLASSES = 16, 8
STEPS = 20


class Counted(Client):
    """Lists the operations that it has run."""

    def __init__(self, url):
        super().__init__(url)
        self.ran = []

    def run(self, request):
        self.ran.append(request.operation)
        return super().run(request)


@pytest.fixture
def ks(cpu_url):
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # Idle ones would spin while the service works.
    with Counted(cpu_url) as client:
        yield client
    torch.set_num_threads(threads)


def twins(model, ks, changed=1):
    """A copy that runs on the service, and the model itself."""
    ours = deepcopy(model)
    assert offload(ours, ks) == changed
    return ours, model


def step(model, x, call=lambda model, x: model(x)):
    """All that comes of a forward and a backward pass."""
    x = x.clone().requires_grad_()
    y = call(model, x)
    y.backward(torch.arange(y.numel()).cos().view(y.shape).to(y))
    gradients = {name: each.grad for name, each in model.named_parameters()}
    return {"y": y, "dx": x.grad, "gradients": gradients, "state": model.state_dict()}


def randomized(model):
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    return model.double()


def normal(shape):
    return torch.randn(shape, dtype=torch.float64)


def encoder():
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 32, dropout=0, batch_first=True)
    return nn.TransformerEncoder(layer, 2)


def transformer():
    head = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, CLASSES), nn.Flatten(0, 1), nn.LogSoftmax(-1)
    tokens = torch.randint(CLASSES, (2, 4, 6))
    model = nn.Sequential(nn.Embedding(CLASSES, WIDTH), encoder(), *head)
    return model, tokens, (tokens.flatten(1) + 1) % CLASSES


def convolutional():
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True)),
        *(nn.Conv2d(8, 8, 3), nn.GroupNorm(2, 8), nn.ReLU(inplace=True), nn.Flatten()),
        *(nn.Linear(128, CLASSES), nn.BatchNorm1d(CLASSES), nn.LogSoftmax(1)),
    )
    return model.double(), normal((2, 8, 3, 8, 8)), torch.randint(CLASSES, (2, 8))


def train(model, batches, targets):
    losses = []
    for number in range(STEPS):
        loss = nn.functional.nll_loss(model(batches[number % 2]), targets[number % 2])
        model.zero_grad()
        loss.backward()
        losses.append(loss.item())
        with torch.no_grad():  # torch.optim takes seconds to import.
            for parameter in model.parameters():
                parameter -= 0.1 * parameter.grad
    return losses


@pytest.mark.parametrize(("build", "changed"), [(transformer, 6), (convolutional, 4)])
def test_training_follows_plain_pytorch(ks, build, changed):
    model, batches, targets = build()
    ours, theirs = twins(model, ks, changed)
    losses = train(ours, batches, targets)
    wanted = train(theirs.double(), batches, targets)
    assert len(ks.ran) == STEPS * changed * 2
    assert losses[-1] < losses[0] / 2
    close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5, check_dtype=False)
    close(losses, wanted)
    close(ours.state_dict(), theirs.state_dict())


def no_longer_tracking():
    module = nn.BatchNorm2d(4)
    module.track_running_stats = False
    return module


@pytest.mark.filterwarnings("ignore:Implicit dimension")
@pytest.mark.parametrize(
    ("module", "shape"),
    [
        (nn.LayerNorm(4, eps=0.1), ROWS),
        (nn.LayerNorm((2, 2), bias=False), IMAGES),
        (nn.RMSNorm(4, eps=0.1), ROWS),
        (nn.GroupNorm(2, 4, eps=0.1), IMAGES),
        (nn.BatchNorm1d(4, eps=0.1, momentum=0.3), (2, 4, 4)),
        (nn.BatchNorm2d(4, momentum=None), IMAGES),
        (nn.BatchNorm2d(4), (0, 4, 2, 2)),
        (nn.BatchNorm3d(4, affine=False, track_running_stats=False), (*IMAGES, 1)),
        (no_longer_tracking(), IMAGES),
        (nn.Softmax(), ROWS),
        (nn.LogSoftmax(), (4, 1, 1)),
        (nn.Softmax(0), ()),
    ],
    ids=str,
)
def test_a_module_trains_and_evaluates_as_before(ks, module, shape):
    ours, theirs = twins(randomized(module), ks)
    for training in True, True, False:
        x = normal(shape)
        torch.testing.assert_close(step(ours.train(training), x), step(theirs.train(training), x))
    assert len(ks.ran) == 6


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_rmsnorm_has_pytorchs_default_epsilon(ks, dtype):
    ours, theirs = twins(nn.RMSNorm(4, dtype=dtype), ks)
    x = torch.full(ROWS, 1e-8 if dtype == torch.float64 else 1e-4, dtype=dtype)
    torch.testing.assert_close(ours(x), theirs(x))


@pytest.mark.parametrize(
    ("module", "shape", "error", "cause"),
    [
        (nn.BatchNorm2d(4), ROWS, ValueError, "expected 4D input"),
        (nn.BatchNorm1d(4), (1, 4), ValueError, "more than 1 value per channel"),
        (nn.BatchNorm1d(4, track_running_stats=False).eval(), (1, 4), ValueError, "more than 1"),
        (nn.LayerNorm(3, elementwise_affine=False), ROWS, RuntimeError, "normalized_shape"),
        (nn.RMSNorm(3, elementwise_affine=False), ROWS, RuntimeError, "normalized_shape"),
    ],
)
def test_what_pytorch_refuses_is_refused(ks, module, shape, error, cause):
    for twin in twins(module, ks):
        with pytest.raises(error, match=cause):
            twin(torch.ones(shape))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("norm", [nn.LayerNorm(8), nn.BatchNorm1d(8), nn.Softmax(1)], ids=str)
def test_autocast_gives_pytorchs_types(ks, norm, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("PyTorch has no GPU")

    def call(model, x):
        with torch.autocast(device, torch.bfloat16):
            return model(x)

    model = nn.Sequential(nn.Linear(8, 8), deepcopy(norm)).to(device)
    x = torch.randn(6, 8, device=device)
    ours, theirs = (step(twin, x, call) for twin in twins(model, ks))
    torch.testing.assert_close(ours, theirs, rtol=0.03, atol=0.1)


def test_a_bfloat16_result_may_be_changed_in_place(ks):
    model = nn.Sequential(nn.RMSNorm(4, dtype=torch.bfloat16), nn.ReLU(inplace=True))
    x = torch.randn(ROWS, dtype=torch.bfloat16)
    ours, theirs = twins(model, ks)
    wanted = step(theirs.double(), x.double())
    torch.testing.assert_close(step(ours, x), wanted, rtol=0.01, atol=0.01, check_dtype=False)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(ks, reentrant):
    model = randomized(nn.Sequential(nn.GroupNorm(2, 4), nn.ReLU(inplace=True), nn.BatchNorm2d(4)))
    call, x = partial(torch.utils.checkpoint.checkpoint, use_reentrant=reentrant), normal(IMAGES)
    torch.testing.assert_close(*(step(twin, x, call) for twin in twins(model, ks, 2)))
    assert (ks.ran.count("groupnorm"), ks.ran.count("groupnorm_backward")) == (2, 1)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_running_statistics_advance_without_gradients(ks, mode):
    (ours, theirs), x = twins(nn.BatchNorm2d(4).double(), ks), normal(IMAGES)
    with mode():
        y = ours(x)
        torch.testing.assert_close((y, ours.state_dict()), (theirs(x), theirs.state_dict()))
    assert not y.requires_grad


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("padding", [None, torch.arange(6) >= torch.tensor([[6], [4]])])
def test_a_transformers_fused_inference_does_not_skip_the_service(ks, padding):
    models, x = twins(encoder().eval(), ks, 4), torch.randn(2, 6, WIDTH)
    with torch.inference_mode():
        torch.testing.assert_close(*(model(x, src_key_padding_mask=padding) for model in models))
    assert len(ks.ran) == (4 if padding is None else 8)


def test_a_module_keeps_its_class_parameters_and_hooks(ks):
    norm, seen = nn.LayerNorm(4).double(), []
    weight, x = norm.weight, normal(ROWS)
    norm.register_forward_hook(lambda module, inputs, y: y + 1)
    norm.register_full_backward_hook(lambda module, dx, dy: seen.append(module))
    assert offload(nn.ModuleList([norm, nn.Sequential(norm)]), ks) == 1
    torch.testing.assert_close(step(norm, x)["y"], nn.functional.layer_norm(x, (4,)) + 1)
    assert (type(norm), seen, ks.ran) == (nn.LayerNorm, [norm], ["layernorm", "layernorm_backward"])
    assert norm.weight is weight


def test_a_second_offload_changes_only_the_client(ks, cpu_ks):
    module = nn.Softmax(-1)
    assert [offload(module, client) for client in (cpu_ks, cpu_ks, ks, ks)] == [1, 0, 1, 0]
    module(input=normal(ROWS))
    assert ks.ran == ["softmax"]


def test_a_forward_of_the_modules_own_is_left_alone(ks):
    class Renamed(nn.LayerNorm):
        pass

    class Doubled(nn.LayerNorm):
        def forward(self, x):
            return 2 * super().forward(x)

    patched = nn.LayerNorm(4)
    patched.forward = torch.tanh
    model, x = randomized(nn.Sequential(Renamed(4), Doubled(4), patched)), normal(ROWS)
    torch.testing.assert_close(*(twin(x) for twin in twins(model, ks)))
    assert ks.ran == ["layernorm"]


def test_a_lazy_module_stays_on_the_service_once_it_has_its_shape(ks):
    ours, theirs = (nn.LazyBatchNorm2d(dtype=torch.float64) for _ in range(2))
    assert offload(ours, ks) == 1
    for x in normal((2, *IMAGES)):
        torch.testing.assert_close(step(ours, x), step(theirs, x))
    assert (type(ours), ks.ran.count("batchnorm")) == (nn.BatchNorm2d, 2)


def test_a_deep_copy_shares_the_client_and_a_pickle_is_plain_pytorch(ks):
    (ours, theirs), x = twins(randomized(nn.LayerNorm(4)), ks), normal(ROWS)
    copied, pickled = deepcopy(ours), pickle.dumps(ours)
    nn.init.zeros_(ours.weight)
    assert b"kernelserve" not in pickled
    loaded = pickle.loads(pickled)
    torch.testing.assert_close([copied(x), loaded(x)], [theirs(x)] * 2)
    assert ks.ran == ["layernorm"]
    assert offload(loaded, ks) == 1


def test_the_model_must_be_a_module(ks):
    with pytest.raises(InvalidRequest, match=r"model: expected a torch\.nn\.Module"):
        offload(ks, nn.LayerNorm(4))
