"""What benchmarks/gpu.py measures: these in bfloat16, and the workloads in float32."""

from functools import partial

import torch
from torch import Tensor, nn

import workloads
from workloads import Builder, Workload


class Product(nn.Module):
    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return a @ b


def product(rows: int, columns: int, depth: int) -> Workload:
    return Product(), {"a": torch.randn(rows, depth), "b": torch.randn(depth, columns)}


def two_products(width: int) -> Workload:
    """With nothing between them, so that PyTorch makes exactly two cuBLAS calls."""
    layers = [nn.Linear(width, width, bias=False) for _ in range(2)]
    return nn.Sequential(*layers), {"x": torch.randn(2**25 // width, width)}


def in_bfloat16(builder: Builder) -> Workload:
    model, inputs = builder()
    narrowed = {name: x.bfloat16() if x.is_floating_point() else x for name, x in inputs.items()}
    # As in real decoders, rotary angles stay in float32: bfloat16 cannot hold a position.
    rates = getattr(model, "rates", None)
    model.bfloat16()
    if rates is not None:
        model.rates = rates
    return model, narrowed


def donated(name: str) -> tuple[str, ...]:
    """The inputs that Sessile and PyTorch both update in place."""
    return workloads.DONATED.get(
        "decode_scatter" if name in _DECODE else name.removesuffix("_f32"), ()
    )


_LLAMA_3_8B = {"width": 4096, "heads": 32, "kv_heads": 8, "hidden": 14336}
_DECODE: dict[str, Builder] = {
    f"llama_8b_batch_{batch}": partial(workloads.decode, batch, 4096, False, **_LLAMA_3_8B)
    for batch in (1, 16)
}
_NARROW: dict[str, dict[str, Builder]] = {
    "decode": _DECODE,
    "products": {
        f"product_{size}": partial(product, size, size, size) for size in (4096, 1024, 8192)
    },
    "pairs": {f"pair_{width}": partial(two_products, width) for width in (16, 32, 64, 128, 256)},
    # The Llama 3 8B layers take the place of decode_scatter.
    "movement": {
        name: builder
        for name, builder in workloads.GROUPS["movement"].items()
        if name != "decode_scatter"
    },
    "attention": {
        "attention_2k": workloads.GROUPS["chains"]["attention_2k"],
        "attention_4k": partial(workloads.attention, 32, 4096, 128),
    },
    "networks": {name: workloads.GROUPS["networks"][name] for name in ("resnet50", "vit_base")},
}

GROUPS: dict[str, dict[str, Builder]] = {
    **{
        group: {name: partial(in_bfloat16, case) for name, case in cases.items()}
        for group, cases in _NARROW.items()
    },
    "products_f32": {"product_4096_f32": partial(product, 4096, 4096, 4096)},
    **{
        f"{group}_f32": {f"{name}_f32": case for name, case in cases.items()}
        for group, cases in workloads.GROUPS.items()
    },
}
BUILDERS = {name: builder for cases in GROUPS.values() for name, builder in cases.items()}
