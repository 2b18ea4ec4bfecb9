"""What benchmarks/gpu.py measures: the float32 workloads, and these in bfloat16."""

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
    return model.bfloat16(), narrowed


_LLAMA_3_8B = {"width": 4096, "heads": 32, "kv_heads": 8, "hidden": 14336}
_NARROW: dict[str, dict[str, Builder]] = {
    "products": {
        f"product_{size}": partial(product, size, size, size) for size in (1024, 2048, 4096, 8192)
    },
    "chains": {f"pair_{width}": partial(two_products, width) for width in (16, 32, 64, 128, 256)},
    "decode": {
        f"llama_8b_batch_{batch}": partial(workloads.decode, batch, 4096, False, **_LLAMA_3_8B)
        for batch in (1, 16)
    },
    "networks": {name: workloads.GROUPS["networks"][name] for name in ("resnet50", "vit_base")},
}

GROUPS: dict[str, dict[str, Builder]] = {
    **{
        f"{group}_bf16": {
            f"{name}_bf16": partial(in_bfloat16, case) for name, case in cases.items()
        }
        for group, cases in _NARROW.items()
    },
    "products": {"product_4096": partial(product, 4096, 4096, 4096)},
    **workloads.GROUPS,
}
BUILDERS = {name: builder for cases in GROUPS.values() for name, builder in cases.items()}
