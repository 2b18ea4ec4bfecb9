"""Runs PyTorch's own operator samples (OpInfo) through the torch.compile back end."""

import argparse
import collections
import itertools
import json
import warnings
from pathlib import Path
from typing import Any

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map

from sessile._dynamo import backend

TOLERANCES = {torch.float64: 1e-7, torch.float32: 2e-4, torch.float16: 1e-2, torch.bfloat16: 4e-2}
UNINITIALISED = ("empty", "new_empty", "resize")
RANKS = ["compiled", "left to PyTorch", "not traced", "failed", "wrong"]


def evaluate(function: Any, sample: Any, has_gradients: bool) -> list[Any]:
    torch.manual_seed(0)
    results: list[Any] = tree_leaves(function(sample.input, *sample.args, **sample.kwargs))
    inputs = tree_leaves([sample.input, sample.args, sample.kwargs])
    inputs, outputs = (
        [x for x in xs if getattr(x, "requires_grad", False)] for xs in (inputs, results)
    )
    if has_gradients and inputs and outputs:
        cotangents = [torch.arange(x.numel()).reshape(x.shape).cos().to(x.dtype) for x in outputs]
        results += torch.autograd.grad(outputs, inputs, cotangents, materialize_grads=True)
    return results


def spread_out(tensor: Any) -> Any:
    """The same elements, transposed in memory and with gaps between them."""
    if not torch.is_tensor(tensor) or tensor.layout != torch.strided or not tensor.dim():
        return tensor
    axes = [*reversed(range(tensor.dim()))]
    doubled = torch.stack([tensor.detach().permute(axes)] * 2, -1)
    return doubled[..., 1].permute(axes).requires_grad_(tensor.requires_grad)


def judge(operator: Any, sample: Any, arguments: argparse.Namespace) -> tuple[str, str] | None:
    def function(*values: Any, **options: Any) -> Any:
        return operator.op(*values, **options)

    def attempt(name: str) -> tuple[str, str]:
        torch._dynamo.reset()
        backend._reported.clear()
        compiled = torch.compile(function, backend=name, fullgraph=True, dynamic=arguments.dynamic)
        try:
            actual = evaluate(compiled, sample, arguments.gradients)
        except Exception as error:
            return "failed", f"{type(error).__name__}: {error}"
        tolerance = TOLERANCES.get(arguments.dtype, 2e-4)
        try:
            if not operator.name.startswith(UNINITIALISED):
                torch.testing.assert_close(
                    actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True
                )
        except (AssertionError, TypeError) as error:
            return "wrong", str(error)
        return RANKS[bool(backend._reported)], ", ".join(sorted(backend._reported))

    try:
        expected = evaluate(function, sample, arguments.gradients)
    except Exception:
        return None
    verdict = attempt("sessile")
    # What goes wrong with no compiler behind the tracer says nothing about Sessile.
    if verdict[0] in ("failed", "wrong") and attempt("aot_eager")[0] == verdict[0]:
        return "not traced", ""
    return verdict


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="operators; by default, all")
    parser.add_argument("--dtype", type=lambda name: getattr(torch, name), default=torch.float32)
    parser.add_argument("--samples", type=int, default=6, help="for each operator, evenly spaced")
    parser.add_argument("--gradients", action="store_true")
    parser.add_argument("--dynamic", action="store_true")
    parser.add_argument("--strided", action="store_true", help="no input is contiguous")
    parser.add_argument("--output", type=Path, help="a JSON file for each operator's verdict")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    verdicts = {}
    for operator in op_db:
        if arguments.dtype not in operator.supported_dtypes("cpu") or (
            arguments.names and operator.name not in arguments.names
        ):
            continue
        if arguments.gradients and not operator.supports_autograd:
            continue
        samples = list(
            itertools.islice(
                operator.sample_inputs("cpu", arguments.dtype, requires_grad=arguments.gradients),
                500,
            )
        )
        chosen = samples[:: -max(1, -(-len(samples) // arguments.samples))]
        if arguments.strided and not operator.name.startswith("as_strided"):
            for sample in chosen:
                sample.input, sample.args = tree_map(spread_out, (sample.input, sample.args))
        found = [each for sample in chosen if (each := judge(operator, sample, arguments))]
        if found:
            verdict, detail = max(found, key=lambda each: RANKS.index(each[0]))
            verdicts[operator.full_name] = verdict
            if verdict != "compiled":
                print(
                    f"{operator.full_name}: {verdict}: {' '.join(detail.split())[:300]}", flush=True
                )
    print(dict(collections.Counter(verdicts.values())))
    if arguments.output:
        arguments.output.write_text(json.dumps(verdicts, indent=1))


if __name__ == "__main__":
    main()
