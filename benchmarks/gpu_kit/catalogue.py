"""The models that are timed, and their sizes.

A model is exported once for each type, with open dimensions and without its weights. Those are
seeded where it runs, which needs neither an exporter nor the room to carry them.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

import workloads
from gpu_kit import language, quantised, vision

WEIGHTS_FILE = "weights.bin"

Size = tuple[int, ...]


class Model(NamedTuple):
    name: str
    module: Callable[[], nn.Module]
    inputs: Callable[..., dict[str, Tensor]]
    small: Size
    """It is exported at this size, and rehearsed at it on a CPU."""
    open_axes: dict[str, tuple[int, ...]] = {}  # noqa: RUF012
    donated: tuple[str, ...] = ()
    in_bytes: bool = False
    """Whether its products take 8-bit integers. PyTorch's then take bfloat16."""
    trains: bool = False
    """Whether it gives a loss. The results are then its gradients."""


class Case(NamedTuple):
    model: Model
    sizes: list[Size]
    """With several, one compile serves them all."""
    dtype: torch.dtype = torch.bfloat16

    @property
    def is_open(self) -> bool:
        return len(self.sizes) > 1

    @property
    def file_name(self) -> str:
        return f"{self.model.name}_{str(self.dtype).removeprefix('torch.')}.onnx"

    def small_sizes(self) -> list[Size]:
        small = self.model.small
        return [small, tuple(size + 3 for size in small)][: 1 + self.is_open]

    def module(self) -> nn.Module:
        torch.manual_seed(0)
        module = self.model.module().eval()
        # As in real decoders, rotary angles stay in float32: bfloat16 cannot hold a position.
        rates = {each: each.rates for each in module.modules() if hasattr(each, "rates")}
        module.to(self.dtype)
        for each, wide in rates.items():
            each.rates = wide
        return module

    def inputs(self, size: Size) -> dict[str, Tensor]:
        inputs = self.model.inputs(*size).items()
        return {name: x.to(self.dtype) if x.is_floating_point() else x for name, x in inputs}


def stored_weights(module: nn.Module) -> Iterator[tuple[str, Tensor, int]]:
    """Each with its name, and its offset in the file of weights."""
    offset = 0
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point() or tensor.element_size() == 1:
            yield name, tensor, offset
            offset += -(-tensor.nbytes // 64) * 64


def _images(batch: int, height: int, width: int) -> dict[str, Tensor]:
    return {"image": torch.randn(batch, 3, height, width)}


def _calibrated(kind: Callable[[], nn.Module]) -> nn.Module:
    """With unshifted norms, a seeded network amplifies rounding until it hides a wrong layer."""
    network = kind()
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            nn.init.ones_(layer.bias)
    return workloads.calibrated(network, 224)


def _network(name: str, kind: Callable[[], nn.Module], small: Size, *axes: int) -> Model:
    return Model(name, partial(_calibrated, kind), _images, small, {"image": axes})


def _layer(name: str, append: bool, width: int, hidden: int) -> Model:
    layer = partial(language.Layer, width, 32, 8, hidden, append)
    axes = {"x": (0,), "keys": (0, 2), "values": (0, 2)}
    inputs = partial(language.layer_inputs, width, append)
    return Model(name, layer, inputs, (2, 20), axes, () if append else ("keys", "values"))


def _decoder(name: str, shape: language.Shape) -> tuple[Model, Model]:
    module, caches = partial(language.Llama, shape), shape.caches
    axes = {"tokens": (0,), **dict.fromkeys(caches, (0, 2))}
    return (
        Model(f"{name}_prompt", module, shape.prompt_inputs, (9,), {"tokens": (1,)}),
        Model(f"{name}_decode", module, shape.decode_inputs, (2, 20), axes, caches),
    )


def _in_four_bits(model: Model, name: str) -> Model:
    return model._replace(name=name, module=lambda: quantised.in_four_bits(model.module()))


def _whole_decoder(name: str, shape: language.Shape, bits: int) -> dict[str, Case]:
    """As when it generates: the lengths are open, and the batch is one."""
    prompt, decode = _decoder(name, shape)
    if bits == 4:
        prompt, decode = (_in_four_bits(each, each.name) for each in (prompt, decode))
    dtype = torch.float32 if bits == 32 else torch.bfloat16
    return {
        prompt.name: Case(prompt, [(512,), (4000,)], dtype),
        decode.name: Case(decode, [(1, 512), (1, 4000)], dtype),
    }


def _in_bytes(name: str, kind: Callable[[], nn.Module], batch: int) -> dict[str, Case]:
    def module() -> nn.Module:
        return quantised.in_static_bytes(_calibrated(kind), *_images(4, 224, 224).values())

    model = Model(name, module, _images, (2, 64, 96), {"image": (0, 2, 3)}, in_bytes=True)
    return {name: Case(model, [(batch, 224, 224)], torch.float32)}


def _chain(name: str, rows: int, *widths: int, is_plain: bool = False) -> dict[str, Case]:
    """A plain one has nothing between its products, so that PyTorch only calls cuBLAS."""

    def module() -> nn.Module:
        if is_plain:
            return nn.Sequential(*(nn.Linear(width, width, bias=False) for width in widths[1:]))
        return workloads.chain(1, *widths)[0]

    model = Model(
        name, module, lambda rows: {"x": torch.randn(rows, widths[0])}, (300,), {"x": (0,)}
    )
    return {name: Case(model, [(rows,)])}


def _attention(name: str, heads: int, head: int, is_causal: bool) -> Model:
    def inputs(length: int) -> dict[str, Tensor]:
        return {each: torch.randn(1, heads, length, head) for each in "qkv"}

    module = partial(language.Attention, is_causal)
    return Model(name, module, inputs, (70,), dict.fromkeys("qkv", (2,)))


class Product(nn.Module):
    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return a @ b


RESNET = _network("resnet50", vision.resnet50, (2, 64, 96), 0, 2, 3)
BERT = Model(
    "bert", language.Bert, language.bert_inputs, (2, 9), dict.fromkeys(("tokens", "mask"), (0, 1))
)
BYTE_BERT = BERT._replace(
    name="int8_bert", module=lambda: quantised.in_dynamic_bytes(language.Bert()), in_bytes=True
)
# Layers of Llama 3.2 1B, and all of SmolLM2-135M.
LLAMA = language.Shape(2048, 32, 8, 8192, 4, 32_000)
LARGE_DECODER = LLAMA._replace(layers=8, vocabulary=16_000)
SMALL_DECODER = language.Shape(576, 9, 3, 1536, 30, 49_152)
PROMPT, DECODE = _decoder("llama", LLAMA)
YOLO = Model(
    "yolo_block",
    partial(workloads.SplitConcatBlock, 32),
    lambda batch: {"x": torch.randn(batch, 32, 160, 160)},
    (2,),
    {"x": (0,)},
)
LARGE_LAYER = _layer("llama_8b_layer", False, 4096, 14336)
FOUR_BIT_LAYER = _in_four_bits(LARGE_LAYER, "four_bit_layer")
TRAINED = language.Shape(1024, 16, 4, 2816, 4, 8192)
TRAINING = Model(
    "training_step",
    partial(language.LlamaLoss, TRAINED),
    TRAINED.prompt_inputs,
    (256,),
    trains=True,
)
CAUSAL = _attention("causal_attention", 32, 128, True)
ATTENTION = _attention("attention", 12, 64, False)
PRODUCT = Model(
    "product",
    Product,
    lambda size: {name: torch.randn(size, size) for name in "ab"},
    (96,),
    dict.fromkeys("ab", (0, 1)),
)


def _fixed_network(name: str, kind: Callable[[], nn.Module], batch: int, size: int) -> Case:
    return Case(_network(name, kind, (batch, size, size)), [(batch, size, size)])


GROUPS: dict[str, dict[str, Case]] = {
    "networks": {
        "resnet50": Case(RESNET, [(32, 224, 224)]),
        "bert": Case(BERT, [(8, 512)]),
        "llama_prompt": Case(PROMPT, [(2048,)]),
        "llama_decode": Case(DECODE, [(1, 4096)]),
    },
    "movement": {
        "shufflenet_v2": _fixed_network("shufflenet_v2", vision.shufflenet_v2, 16, 224),
        "efficientvit": _fixed_network("efficientvit", vision.efficientvit_b0, 1, 512),
        "swin_tiny": _fixed_network("swin_tiny", vision.swin_tiny, 1, 224),
        "yolo_block": Case(YOLO, [(16,)]),
        "decode_scatter": Case(_layer("decode_scatter", False, 2048, 8192), [(16, 4096)]),
        "decode_append": Case(_layer("decode_append", True, 2048, 8192), [(1, 4096)]),
    },
    "open": {
        "open_bert": Case(BERT, [(1, 12), (8, 512)]),
        "open_llama_decode": Case(DECODE, [(2, 100), (16, 4096)]),
        "open_llama_prompt": Case(PROMPT, [(16,), (2048,)]),
        "open_resnet50": Case(RESNET, [(2, 224, 224), (32, 160, 320)]),
    },
    "chains": {
        "attention_2k": Case(ATTENTION, [(2048,)]),
        "causal_attention_4k": Case(CAUSAL, [(4096,)]),
        **{
            name: case
            for width in (16, 32, 64, 128, 256, 512)
            for name, case in _chain(f"chain_{width}", 2**24 // width, *[width] * 3).items()
        },
        **_chain("chain_deep", 2**18, 32, 64, 64, 64, 16),
    },
    "decoders": {
        **_whole_decoder("large_q4", LARGE_DECODER, 4),
        **_whole_decoder("small_q4", SMALL_DECODER, 4),
        **_whole_decoder("small_f32", SMALL_DECODER, 32),
    },
    "quantised": {
        **_in_bytes("int8_resnet50", vision.resnet50, 32),
        **_in_bytes("int8_mobilenet_v2", vision.mobilenet_v2, 32),
        "int8_bert": Case(BYTE_BERT, [(8, 512)], torch.float32),
        **{f"four_bit_batch_{batch}": Case(FOUR_BIT_LAYER, [(batch, 1024)]) for batch in (1, 16)},
    },
    "training": {"training_step": Case(TRAINING, [(1024, 4)])},
    "float32": {
        "resnet50_float32": Case(RESNET, [(1, 224, 224)], torch.float32),
        "bert_float32": Case(BERT, [(1, 128)], torch.float32),
        "product_float32": Case(PRODUCT, [(4096,)], torch.float32),
    },
    "kernels": {
        **{f"product_{size}": Case(PRODUCT, [(size,)]) for size in (4096, 1024, 8192)},
        **{f"llama_8b_batch_{batch}": Case(LARGE_LAYER, [(batch, 4096)]) for batch in (1, 16)},
        **{
            name: case
            for width in (16, 64, 256)
            for name, case in _chain(
                f"pair_{width}", 2**25 // width, *[width] * 3, is_plain=True
            ).items()
        },
    },
}
