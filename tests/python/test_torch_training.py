"""Training under torch.compile: attention's gradient, optimisers, and what they keep in memory."""

import copy
import os
import re
import resource
import signal
import warnings
import weakref
from random import Random

import pytest
import torch
from torch import nn
from torch.nn import functional

from sessile._dynamo import saved, segment
from sessile._dynamo.attention_operators import attention
from torch_support import assert_close, attention_operands, compiled, outcomes

pytestmark = [
    pytest.mark.filterwarnings("error:Sessile leaves"),
    pytest.mark.usefixtures("programs"),
]


@pytest.mark.parametrize("dropout", [0.0, 0.25])
@pytest.mark.parametrize("kind", ["short", "causal", "boolean mask", "padding"])
def test_the_gradient_of_attention(kind, dropout):
    queries, keys = (20, 30) if kind == "short" else (300, 270)
    shown = torch.ones(queries, keys, dtype=torch.bool).tril(-140)
    mask = {"boolean mask": shown, "padding": torch.randn(2, 1, 1, keys).relu().log()}.get(kind)

    def attend(*operands):
        return functional.scaled_dot_product_attention(
            *operands, mask, dropout, kind == "causal", enable_gqa=True
        )

    assert_close(*outcomes(attend, attention_operands(queries, keys)))


@pytest.mark.parametrize("dropout", [0.0, 0.25])
def test_attention_trains_at_any_length_in_linear_memory(models, dropout):
    def attend(*operands):
        return functional.scaled_dot_product_attention(*operands, None, dropout, True, scale=0.5)

    def workspace(length, dynamic):
        assert_close(*outcomes(attend, attention_operands(length, length, 4), dynamic=dynamic))
        return sum(model.report()["workspace_bytes"] for model in models[-2:])

    *_, short, long = [workspace(length, True) for length in (5, 257, 400, 1024, 2048)]
    assert len(models) == 2
    assert long < 2.1 * short
    # Each fixed length has its own plan, and the CPU's caches decide how many blocks that stores.
    torch._dynamo.reset()
    scores = 4 * 2 * 4 * 2048 * 2048
    assert max(long, workspace(2048, False)) < scores / 4


@pytest.mark.filterwarnings("ignore:Dropout mask")
def test_long_attention_draws_its_own_mask_alike_in_both_passes(programs, monkeypatch):
    monkeypatch.setattr("sessile._dynamo.attention.MOST_DRAWS", 1)

    def attend(*operands):
        return functional.scaled_dot_product_attention(*operands, None, 0.25)

    # With these values the result is the weights, which shows the mask.
    queries, keys, _ = attention_operands(300, 270, 4)
    operands = queries, keys, torch.eye(270).repeat(2, 4, 1, 1).requires_grad_()
    result = compiled(attend)(*operands)
    keeps = result != 0
    assert abs(keeps.float().mean() - 0.75) < 0.005
    for axis in range(4):
        assert abs((keeps == keeps.roll(1, axis)).float().mean() - 0.625) < 0.005
    expected = attention(*operands, None, keeps, 0.25, False, None)
    assert_close(*[torch.autograd.grad(y.sin().sum(), operands) for y in (result, expected)])
    sizes = []
    for length in (1024, 2048):
        result = compiled(attend, dynamic=False)(*attention_operands(length, length, 4))
        held = sum(each.nbytes for each in result.grad_fn.saved_tensors)
        result.sum().backward()
        sizes.append(held + programs[-2]["workspace_bytes"] + programs[-1]["workspace_bytes"])
    assert sizes[1] < 2.1 * sizes[0]


def test_multihead_attention_with_dropout_saves_no_weights():
    layer, x = nn.MultiheadAttention(16, 2, dropout=0.2), torch.randn(50, 3, 16).requires_grad_()

    def attend(x):
        return layer(x, x, x, need_weights=False)[0]

    assert_close(*outcomes(attend, [x]))
    held = compiled(attend)(x).grad_fn.saved_tensors
    assert [each.dtype for each in held if each.shape[-2:] == (50, 50)] == [torch.bool]


@pytest.mark.parametrize(
    "window", [(2,), (3, 2, 1), ((2, 3), (3, 1), (1, 0)), (2, 2, 0, 2, True), (3, 1, 1)]
)
@pytest.mark.parametrize("shape", [(2, 5, 9, 12), (5, 8, 7)])
def test_the_gradient_of_max_pooling(window, shape):
    x = torch.randn(shape).round().requires_grad_()
    assert_close(*outcomes(lambda x: functional.max_pool2d(x.relu(), *window), [x]))


def test_gradients_of_pooling_and_normalisation_join_their_neighbours(programs):
    layers = nn.Conv2d(8, 16, 1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)
    compiled(nn.Sequential(*layers))(torch.randn(4, 8, 12, 12)).sum().backward()
    for kernel in programs[-1]["kernels"]:
        assert not all(re.match(r"aten\.(max_pool|sub\b)", each) for each in kernel["origins"])


@pytest.mark.parametrize(
    ("kind", "options"),
    [("SGD", {"momentum": 0.9, "weight_decay": 0.1}), ("Adam", {"amsgrad": True}), ("AdamW", {})],
)
def test_an_optimiser_makes_one_pass_in_place(programs, kind, options):
    ours = [nn.Parameter(torch.randn(300, 301)), nn.Parameter(torch.randn(70, 500).mT)]
    theirs = copy.deepcopy(ours)
    optimisers = [getattr(torch.optim, kind)(each, 0.01, **options) for each in (ours, theirs)]
    steps = [torch.compile(optimisers[0].step, backend="sessile"), optimisers[1].step]
    for _ in range(3):
        for first, second in zip(ours, theirs, strict=True):
            first.grad = second.grad = torch.randn_like(first)
        for step in steps:
            step()
    assert_close(ours, theirs, atol=1e-6)
    report = programs[-1]
    assert len([each for each in report["kernels"] if each["bytes"] > 1000]) == len(ours)
    assert report["workspace_bytes"] < 4096
    assert len(report["donations"]) == len(report["names"]) - len(ours)


@pytest.mark.parametrize(("channels", "stride"), [(64, 1), (72, 2), (70, 1)])
def test_the_gradient_by_the_weights_of_a_wide_convolution(channels, stride):
    x = torch.randn(5, channels, 11, 12).to(memory_format=torch.channels_last)
    weights = (torch.randn(260, channels, 3, 3) / 24).requires_grad_()
    assert_close(
        *outcomes(lambda w: functional.conv2d(x, w, None, stride, 1), [weights]), atol=1e-3
    )


def test_a_forked_child_runs_without_its_parents_threads():
    function, x = compiled(lambda x: x.sin()), torch.ones(1 << 20)
    expected = function(x)[-1].item()
    with warnings.catch_warnings(action="ignore"):
        child = os.fork()
    if child == 0:
        signal.alarm(20)
        os._exit(function(x)[-1].item() != expected)
    assert os.waitpid(child, 0)[1] == 0


def test_an_input_that_is_still_needed_is_not_overwritten():
    def rotate(a, b, c):
        old = a.clone()
        a.copy_(a.flip(0) + b)
        b.add_(old.sum(0))
        c.copy_(c.T * 2)
        return old * a

    ours = [torch.randn(200, 200) for _ in range(3)]
    theirs = copy.deepcopy(ours)
    assert_close((compiled(rotate)(*ours), ours), (rotate(*theirs), theirs))


@pytest.mark.parametrize("seed", range(12))
def test_random_mutations_agree_with_eager_mode(seed):
    random = Random(seed)
    reads = [
        lambda x: x,
        lambda x: x.sin(),
        lambda x: x.T,
        lambda x: x.flip(1),
        lambda x: x.mean(0),
    ]
    steps = [
        (*random.choices(range(4), k=3), *random.choices(reads, [4, 4, 1, 1, 1], k=2))
        for _ in range(5)
    ]

    def mutate(*tensors):
        for target, left, right, first, second in steps:
            tensors[target].copy_(first(tensors[left]) * 0.5 + second(tensors[right]))
        return tensors[0] @ tensors[1]

    ours = [torch.randn(130, 130) for _ in range(4)]
    theirs = copy.deepcopy(ours)
    assert_close((compiled(mutate)(*ours), ours), (mutate(*theirs), theirs), atol=1e-3)


def test_attention_that_is_left_to_pytorch_gives_the_same():
    operands, keeps = attention_operands(9, 7), torch.rand(2, 4, 9, 7) < 0.75
    assert_close(
        *outcomes(lambda *given: attention(*given, None, keeps, 0.25, True, None), operands)
    )


def test_saved_tensors_are_channels_last_and_go_as_the_backward_pass_does(monkeypatch):
    monkeypatch.setattr(saved, "LEAST_RELEASED_BYTES", 1)
    blocks = [(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()) for _ in range(4)]
    network, x = nn.Sequential(*sum(blocks, ())), torch.randn(2, 8, 6, 6)
    expected = torch.autograd.grad(network(x).square().sum(), network.parameters())
    result = compiled(network)(x)
    images = [
        each for each in result.grad_fn.saved_tensors if each.shape == x.shape and each is not x
    ]
    assert sum(each.stride(1) == 1 for each in images) >= 4
    storages, counts = [weakref.ref(each.untyped_storage()) for each in images], []
    del images
    run = segment.Program.run

    def counting(*arguments):
        counts.append(sum(each() is not None for each in storages))
        return run(*arguments)

    monkeypatch.setattr(segment.Program, "run", counting)
    assert_close(
        torch.autograd.grad(result.square().sum(), network.parameters()), expected, atol=1e-3
    )
    assert counts[-1] <= counts[0] / 2


def test_graphs_of_one_module_share_its_packed_weights():
    def resident_bytes():
        with open("/proc/self/statm") as status:
            return int(status.read().split()[1]) * resource.getpagesize()

    network = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(4)))
    function, sizes = compiled(network, dynamic=False), []
    with torch.no_grad():
        for rows in (4, 1, 50, 7):
            x = torch.randn(rows, 2048)
            assert_close(function(x), network(x))
            sizes.append(resident_bytes())
    assert sizes[-1] - sizes[0] < sum(each.nbytes for each in network.parameters())
