"""The workloads that Sessile's speed and memory are measured on, as ONNX files.

`export` writes NAME.onnx and its inputs NAME.npz. Weights and inputs are seeded and nothing is
downloaded. Needs torch, torchvision, timm, transformers, onnx, onnxscript and onnxruntime.
"""

import sys
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

Workload = tuple[nn.Module, dict[str, Tensor]]
Builder = Callable[[], Workload]


def calibrated(model: nn.Module, size: int) -> nn.Module:
    """Give batch norms real statistics, so that activations neither vanish nor blow up."""
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.reset_running_stats()
            layer.momentum = None
            nn.init.uniform_(layer.weight, 0.5, 1.0)
        elif isinstance(layer, nn.Conv2d) and layer.bias is None:
            # onnxscript 0.5 mixes up the biases that it invents when it folds batch norms.
            layer.bias = nn.Parameter(0.01 * torch.randn(layer.out_channels))
    with torch.no_grad():
        model.train()(torch.randn(4, 3, size, size))
    return model


def torchvision_model(name: str, batch: int = 1, size: int = 224) -> Workload:
    import torchvision

    model = calibrated(torchvision.models.get_model(name), size)
    return model, {"image": torch.randn(batch, 3, size, size)}


def timm_model(name: str, batch: int = 1, size: int = 224) -> Workload:
    import timm

    model = calibrated(timm.create_model(name), size)
    return model, {"image": torch.randn(batch, 3, size, size)}


class HiddenStates(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return self.model(input_ids=input_ids, attention_mask=attention_mask)[0]


def text_model(kind: str, batch: int = 1, length: int = 128, **config: object) -> Workload:
    import transformers

    settings = transformers.AutoConfig.for_model(kind, use_cache=False, **config)
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[-1, -5:] = 0
    ids = torch.randint(5, 1000, (batch, length))
    model = HiddenStates(transformers.AutoModel.from_config(settings))
    return model, {"input_ids": ids, "attention_mask": mask}


class DecodeLayer(nn.Module):
    """One token through a Llama-style layer with grouped-query attention and a key/value cache.

    `append` grows the cache with Concat, as Hugging Face exports do; otherwise the new entry is
    scattered into a cache of fixed size. Outputs 1 and 2 are the next step's `keys` and `values`.
    """

    in_place = False
    """Whether PyTorch updates the cache that it is given, as a run with donation does."""

    def __init__(self, width: int, heads: int, kv_heads: int, hidden: int, append: bool) -> None:
        super().__init__()
        self.heads, self.kv_heads, self.head, self.append = heads, kv_heads, width // heads, append
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width, 1e-5), nn.RMSNorm(width, 1e-5)
        self.qkv = nn.Linear(width, (heads + 2 * kv_heads) * self.head, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.gate_up = nn.Linear(width, 2 * hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)
        self.register_buffer("rates", 5e5 ** (-torch.arange(0, self.head, 2) / self.head))

    def rotate(self, x: Tensor, position: Tensor) -> Tensor:
        angle = (position[:, None] * self.rates).repeat(1, 2)
        low, high = x.chunk(2, -1)
        return x * angle.cos().to(x.dtype) + torch.cat([-high, low], -1) * angle.sin().to(x.dtype)

    def project(self, x: Tensor, position: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        qkv = self.qkv(self.attention_norm(x)).view(*x.shape[:2], -1, self.head).transpose(1, 2)
        q, k, v = qkv.split([self.heads, self.kv_heads, self.kv_heads], 1)
        return self.rotate(q, position), self.rotate(k, position), v

    def attend(self, q: Tensor, keys: Tensor, values: Tensor, position: Tensor) -> Tensor:
        length, group = keys.shape[2], self.heads // self.kv_heads
        k, v = (
            t[:, :, None]
            .expand(-1, -1, group, -1, -1)
            .reshape(q.shape[0], self.heads, length, self.head)
            for t in (keys, values)
        )
        scores = q @ k.transpose(2, 3) * self.head**-0.5
        is_future = torch.arange(length, device=q.device) > position
        return scores.masked_fill(is_future, float("-inf")).softmax(-1) @ v

    def feed_forward(self, x: Tensor, attended: Tensor) -> Tensor:
        x = x + self.out(attended.transpose(1, 2).reshape(x.shape))
        gate, up = self.gate_up(self.mlp_norm(x)).chunk(2, -1)
        return x + self.down(functional.silu(gate) * up)

    def forward(
        self, x: Tensor, keys: Tensor, values: Tensor, position: Tensor
    ) -> tuple[Tensor, ...]:
        q, k, v = self.project(x, position)
        if self.append:
            keys, values = torch.cat([keys, k], 2), torch.cat([values, v], 2)
        elif self.in_place:
            keys, values = keys.index_copy_(2, position, k), values.index_copy_(2, position, v)
        else:
            keys, values = keys.index_copy(2, position, k), values.index_copy(2, position, v)
        return self.feed_forward(x, self.attend(q, keys, values, position)), keys, values


def decode(
    batch: int,
    context: int,
    append: bool,
    width: int = 2048,
    heads: int = 32,
    kv_heads: int = 8,
    hidden: int = 8192,
) -> Workload:
    """The default sizes are those of Llama 3.2 1B."""
    cache = (batch, kv_heads, context, width // heads)
    return DecodeLayer(width, heads, kv_heads, hidden, append), {
        "x": torch.randn(batch, 1, width),
        "keys": torch.randn(cache),
        "values": torch.randn(cache),
        "position": torch.tensor([context if append else context - 1]),
    }


class SplitConcatBlock(nn.Module):
    """The split, bottleneck and concatenate block of YOLO11's first stage."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        half = channels // 2
        self.enter, self.leave = (
            nn.Conv2d(channels, channels, 1),
            nn.Conv2d(3 * half, 2 * channels, 1),
        )
        self.narrow = nn.Conv2d(half, half // 2, 3, padding=1)
        self.widen = nn.Conv2d(half // 2, half, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        a, b = functional.silu(self.enter(x)).chunk(2, 1)
        c = b + functional.silu(self.widen(functional.silu(self.narrow(b))))
        return functional.silu(self.leave(torch.cat([a, b, c], 1)))


def split_concat(batch: int, channels: int, size: int) -> Workload:
    return SplitConcatBlock(channels), {"x": torch.randn(batch, channels, size, size)}


def chain(rows: int, *widths: int) -> Workload:
    """Matrix products in a row, with bias and ReLU between them."""
    layers = [m for a, b in pairwise(widths) for m in (nn.Linear(a, b), nn.ReLU())]
    return nn.Sequential(*layers[:-1]), {"x": torch.randn(rows, widths[0])}


class Attention(nn.Module):
    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return (q @ k.transpose(2, 3) * q.shape[-1] ** -0.5).softmax(-1) @ v


def attention(heads: int, length: int, head: int) -> Workload:
    return Attention(), {name: torch.randn(1, heads, length, head) for name in "qkv"}


def conv(ci: int, h: int, w: int, co: int, i: int, j: int) -> Workload:
    return nn.Conv2d(ci, co, (i, j), bias=False), {"x": torch.randn(1, ci, h, w)}


def dense(i: int, j: int, k: int) -> Workload:
    return nn.Linear(k, j, bias=False), {"x": torch.randn(i, k)}


GROUPS: dict[str, dict[str, Builder]] = {
    "networks": {
        "resnet50": partial(torchvision_model, "resnet50"),
        "mobilenet_v2": partial(torchvision_model, "mobilenet_v2"),
        "vit_base": partial(timm_model, "vit_base_patch16_224"),
        "bert_base": partial(text_model, "bert"),
        "gpt2": partial(text_model, "gpt2"),
    },
    "movement": {
        "shufflenet_v2": partial(torchvision_model, "shufflenet_v2_x1_0", batch=16),
        "efficientvit": partial(timm_model, "efficientvit_b0", size=512),
        "swin_tiny": partial(timm_model, "swin_tiny_patch4_window7_224"),
        "yolo_block": partial(split_concat, 16, 32, 160),
        "decode_scatter": partial(decode, 16, 4096, append=False),
        "decode_append": partial(decode, 1, 4096, append=True),
    },
    "chains": {
        **{f"chain_{w}": partial(chain, 2**24 // w, w, w, w) for w in (16, 32, 64, 128, 256, 512)},
        "chain_deep": partial(chain, 2**18, 32, 64, 64, 64, 16),
        "attention_2k": partial(attention, 12, 2048, 64),
    },
    # The seven shapes of Vertex.AI's 2018 comparison of PlaidML, Tensor Comprehensions and TVM.
    "kernels": {
        "conv2d_odd_sml": partial(conv, 16, 57, 57, 34, 3, 2),
        "conv2d_odd_med": partial(conv, 133, 16, 16, 266, 4, 4),
        "conv2d_resnet50_med": partial(conv, 256, 14, 14, 1024, 1, 1),
        "conv2d_vgg_lrg": partial(conv, 128, 122, 122, 128, 3, 3),
        "dense_odd_sml": partial(dense, 122, 98, 179),
        "dense_odd_med": partial(dense, 110, 512, 313),
        "dense_odd_lrg": partial(dense, 333, 455, 633),
    },
}

DONATED: dict[str, tuple[str, ...]] = {"decode_scatter": ("keys", "values")}
"""The inputs of a workload that its caller would let a run update in place."""


def build(builder: Builder) -> Workload:
    torch.manual_seed(0)
    model, inputs = builder()
    return model.eval(), inputs


def export(builder: Builder, path: Path) -> None:
    """Write the model and its inputs, once ONNX Runtime confirms that the export is faithful."""
    import onnxruntime

    model, inputs = build(builder)
    with torch.no_grad():
        result = model(*inputs.values())
        program = torch.onnx.export(
            model, tuple(inputs.values()), input_names=list(inputs), dynamo=True, verbose=False
        )
    program.save(path)
    feeds = {name: x.numpy() for name, x in inputs.items()}
    expected = (result[0] if isinstance(result, tuple) else result).numpy()
    actual = onnxruntime.InferenceSession(str(path)).run(None, feeds)[0]
    if not np.linalg.norm(actual - expected) <= 1e-4 * np.linalg.norm(expected):
        sys.exit(f"{path.stem}: the exported model does not compute what PyTorch does")
    np.savez(path.with_suffix(".npz"), **feeds)
