"""Programs for the accelerators' benchmark and tests: HLO texts, and quantised ONNX models."""

import logging
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

DOT = "lhs_contracting_dims={1}, rhs_contracting_dims={0}"
SCALE = 2**-10


def product(rows: int, depth: int, columns: int, types: str = "s8 s8 s32") -> str:
    left, right, result = types.split()
    return f"""ENTRY main {{
        a = {left}[{rows},{depth}] parameter(0)
        b = {right}[{depth},{columns}] parameter(1)
        ROOT c = {result}[{rows},{columns}] dot(a, b), {DOT}
    }}"""


def multiply(rows: int, columns: int) -> str:
    tile = f"f32[{rows},{columns}]"
    return f"""ENTRY main {{
        a = {tile} parameter(0)
        b = {tile} parameter(1)
        ROOT c = {tile} multiply(a, b)
    }}"""


def convolution(side: int, channels: int, filters: int) -> str:
    return f"""ENTRY main {{
        x = f32[1,{side + 2},{side + 2},{channels}] parameter(0)
        w = f32[3,3,{channels},{filters}] parameter(1)
        ROOT y = f32[1,{side},{side},{filters}] convolution(x, w), window={{size=3x3}},
            dim_labels=b01f_01io->b01f
    }}"""


def perceptron(rows: int, widths: Sequence[int]) -> str:
    """Int8 layers, each with a bias, a scale and a ReLU. It takes x, then each weight and bias."""
    lines = [f"x0 = s8[{rows},{widths[0]}] parameter(0)"]
    for layer, width in enumerate(widths[1:], 1):
        shape = f"[{rows},{width}]"
        text = f"""w# = s8[{widths[layer - 1]},{width}] parameter({2 * layer - 1})
            b# = s32[{width}] parameter({2 * layer})
            product# = s32{shape} dot(x{layer - 1}, w#), {DOT}
            bias# = s32{shape} broadcast(b#), dimensions={{1}}
            sum# = s32{shape} add(product#, bias#)
            real# = f32{shape} convert(sum#)
            scale# = f32{shape} constant({SCALE})
            scaled# = f32{shape} multiply(real#, scale#)
            rounded# = f32{shape} round-nearest-even(scaled#)
            lowest# = f32[] constant(0)
            highest# = f32[] constant(127)
            held# = f32{shape} clamp(lowest#, rounded#, highest#)
            x# = s8{shape} convert(held#)"""
        lines.append(text.replace("#", str(layer)))
    return "ENTRY main {\n" + "\n".join(lines) + "\n}"


def attention(length: int, width: int) -> str:
    """One head in bfloat16. It takes the queries, the keys and the values."""
    rows, scores = f"bf16[{length},{width}]", f"bf16[{length},{length}]"
    reducers = "".join(
        f"{name} {{ a = bf16[] parameter(0)\nb = bf16[] parameter(1)\nc = bf16[] {name}(a, b) }}\n"
        for name in ("add", "maximum")
    )
    return f"""{reducers}ENTRY main {{
        q = {rows} parameter(0)
        k = {rows} parameter(1)
        v = {rows} parameter(2)
        scores = {scores} dot(q, k), lhs_contracting_dims={{1}}, rhs_contracting_dims={{1}}
        least = bf16[] constant(-inf)
        largest = bf16[{length}] reduce(scores, least), dimensions={{1}}, to_apply=maximum
        shift = {scores} broadcast(largest), dimensions={{0}}
        shifted = {scores} subtract(scores, shift)
        weights = {scores} exponential(shifted)
        zero = bf16[] constant(0)
        total = bf16[{length}] reduce(weights, zero), dimensions={{1}}, to_apply=add
        totals = {scores} broadcast(total), dimensions={{0}}
        shares = {scores} divide(weights, totals)
        ROOT result = {rows} dot(shares, v), {DOT}
    }}"""


def transformer(layers: int, width: int = 128) -> tuple[str, list[Any]]:
    """StableHLO for float32 layers on 64 tokens, with heads of 32, and inputs for it."""
    import jax

    def normalised(x: Any) -> Any:
        centred = x - x.mean(-1, keepdims=True)
        return centred * jax.lax.rsqrt((centred * centred).mean(-1, keepdims=True) + 1e-5)

    def network(x: Any, *weights: Any) -> Any:
        for layer in range(layers):
            qkv, out, up, down = weights[4 * layer : 4 * layer + 4]
            q, k, v = (normalised(x) @ qkv).reshape(64, 3, -1, 32).transpose(1, 2, 0, 3)
            heads = jax.nn.softmax(q @ k.swapaxes(1, 2) * 32**-0.5) @ v
            x = x + heads.swapaxes(0, 1).reshape(64, width) @ out
            x = x + jax.nn.gelu(normalised(x) @ up) @ down
        return x

    shapes = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)] * layers
    random = np.random.default_rng(0)
    inputs = [random.normal(0, 0.05, shape).astype(np.float32) for shape in [(64, width), *shapes]]
    return jax.jit(network).lower(*inputs).as_text(), inputs


def quantize(module: Any, shape: Sequence[int], path: Path, **options: Any) -> dict[str, Any]:
    """Export a PyTorch module, quantise it with ONNX Runtime's tool, and give inputs for it."""
    import torch
    from onnxruntime import quantization

    random = np.random.default_rng(0)
    samples = [{"x": random.normal(size=shape).astype(np.float32)} for _ in range(3)]

    class Reader:
        def __init__(self) -> None:
            self.remaining = iter(samples)

        def get_next(self) -> dict[str, Any] | None:
            return next(self.remaining, None)

    plain = path.with_suffix(".float.onnx")
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            example = (torch.from_numpy(samples[0]["x"]),)
            torch.onnx.export(module.eval(), example, input_names=["x"], verbose=False).save(plain)
            quantization.quantize_static(plain, path, Reader(), **options)
    finally:
        logging.disable(logging.NOTSET)
    return samples[0]


def resnet18(path: Path, size: int = 224, **options: Any) -> dict[str, Any]:
    import timm

    module = timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True)
    return quantize(module, (1, 3, size, size), path, **options)


def resnet50(path: Path) -> dict[str, Any]:
    """With random weights."""
    import timm
    import torch

    torch.manual_seed(0)
    module = timm.create_model("resnet50", zero_init_last=False)
    return quantize(module, (1, 3, 224, 224), path)


def bert(path: Path) -> dict[str, Any]:
    """BERT-base with random weights, on the embeddings of 128 tokens."""
    import torch
    from transformers import BertConfig, BertModel

    class Encoder(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.bert = BertModel(BertConfig(vocab_size=2), add_pooling_layer=False)

        def forward(self, x: torch.Tensor) -> Any:
            return self.bert(inputs_embeds=x).last_hidden_state

    torch.manual_seed(0)
    return quantize(Encoder(), (1, 128, 768), path)


def transformer_layer(
    path: Path, length: int = 128, width: int = 768, **options: Any
) -> dict[str, Any]:
    import torch

    torch.manual_seed(0)
    module = torch.nn.TransformerEncoderLayer(width, width // 64, 4 * width, batch_first=True)
    return quantize(module, (1, length, width), path, **options)
