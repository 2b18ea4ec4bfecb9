"""Each kernel's time beside the least that its arithmetic and its bytes allow."""

from typing import Any

import torch

BYTES_IN_A_MICROSECOND = 3.0e6
FLOPS_IN_A_MICROSECOND = {torch.int8: 1600e6, torch.bfloat16: 800e6, torch.float32: 67e6}
"""Nominal rates of an H100."""


def compare(report: dict[str, Any], times: list[float], dtype: torch.dtype) -> list[dict[str, Any]]:
    """`times` are those of one run, in microseconds. Other kernels' give nothing."""
    if len(times) != len(report["kernels"]):
        return []
    return [
        {
            **{key: kernel[key] for key in ("name", "flops", "bytes", "tasks", "reason")},
            "origin": next(iter(kernel["origins"]), ""),
            "us": time,
            "floor_us": max(
                kernel["flops"] / FLOPS_IN_A_MICROSECOND[dtype],
                kernel["bytes"] / BYTES_IN_A_MICROSECOND,
            ),
        }
        for kernel, time in zip(report["kernels"], times, strict=True)
    ]
