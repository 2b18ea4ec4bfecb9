"""Attention's gradient on a GPU target, through torch.compile."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional

from gpu_tensors import needs_shim, shim_environment
from sessile._devices import list_devices
from sessile._dynamo.attention_operators import gpu_attention
from torch_support import assert_close, attention_operands, outcomes

pytestmark = [
    pytest.mark.skipif(
        not any("opencl" in device["target"] for device in list_devices()),
        reason="needs an OpenCL device",
    ),
    pytest.mark.filterwarnings("error:Sessile leaves"),
    pytest.mark.usefixtures("programs"),
]
ON_OPENCL = {"options": {"target": "opencl"}}


def count_recomputations(programs):
    reasons = [kernel["reason"] for each in programs for kernel in each["kernels"]]
    return sum("computed again" in reason for reason in reasons)


@pytest.mark.parametrize(("kind", "dropout"), [("causal", 0.0), ("empty rows", 0.25)])
def test_the_gradient_agrees_with_eager_mode(programs, kind, dropout):
    mask = torch.ones(300, 270, dtype=torch.bool).tril(-140) if kind == "empty rows" else None

    def attend(*operands):
        return functional.scaled_dot_product_attention(
            *operands, mask, dropout, kind == "causal", enable_gqa=True
        )

    assert_close(*outcomes(attend, attention_operands(300, 270), **ON_OPENCL))
    # Dropout stands between the softmax and the product, so the forward pass is not online.
    assert count_recomputations(programs) == (6 if dropout else 3)


def test_open_lengths_take_one_compile_and_store_no_scores(models):
    def attend(*operands):
        return functional.scaled_dot_product_attention(*operands, is_causal=True)

    for length in (5, 1024):
        operands = attention_operands(length, length, 4)
        assert_close(*outcomes(attend, operands, dynamic=True, **ON_OPENCL))
    assert len(models) == 2
    scores = 4 * 2 * 4 * 1024 * 1024
    assert sum(model.report()["workspace_bytes"] for model in models) < scores / 20


def test_multihead_attention_saves_no_weights_under_autocast(programs):
    layer, x = nn.MultiheadAttention(32, 2), torch.randn(256, 1, 32).requires_grad_()

    def attend(x):
        with torch.autocast("cpu"):
            return layer(x, x, x, need_weights=False)[0]

    assert_close(*outcomes(attend, [x], **ON_OPENCL), atol=2e-2)
    assert count_recomputations(programs) == 3


@pytest.mark.parametrize(("target", "dropout"), [("opencl", 0.0), ("cpu", 0.0), ("cpu", 0.25)])
def test_attention_inside_a_transform(target, dropout):
    def loss(query, *others):
        return functional.scaled_dot_product_attention(query, *others, None, dropout).sin().sum()

    operands = [each.detach() for each in attention_operands(20, 30, 4)]
    gradient = torch.func.grad(loss)
    answers = []
    for run in torch.compile(gradient, backend="sessile", options={"target": target}), gradient:
        torch.manual_seed(1)
        answers.append(run(*operands))
    assert_close(*answers)


def test_the_operator_is_attention_in_eager_mode_too():
    operands = attention_operands(20, 30)
    results = (
        gpu_attention(*operands, None, None, 0.0, True, None)[0],
        functional.scaled_dot_product_attention(*operands, is_causal=True, enable_gqa=True),
    )
    assert_close(*[(y, torch.autograd.grad(y.sin().sum(), operands)) for y in results])


@needs_shim
def test_tensor_cores_train_attention_in_bfloat16(tmp_path):
    program = """if True:
        import torch
        from functools import partial
        attend = partial(torch.nn.functional.scaled_dot_product_attention, is_causal=True)
        ours = torch.compile(lambda *x: attend(*x), backend="sessile", options={"target": "cuda"})
        narrow = [torch.randn(1, 1, 256, 32).bfloat16().requires_grad_() for _ in range(3)]
        wide = [x.detach().float().requires_grad_() for x in narrow]
        found = torch.autograd.grad(ours(*narrow).float().sin().sum(), narrow)
        wanted = torch.autograd.grad(attend(*wide).sin().sum(), wide)
        print(max(float((x - y).norm() / y.norm()) for x, y in zip(found, wanted)))
    """
    command = [sys.executable, "-W", "error:Sessile leaves", "-c", program]
    result = subprocess.run(command, env=shim_environment(tmp_path), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert float(result.stdout) < 1e-2
