"""The entry point: AOTAutograd turns a traced module into graphs of ATen operators for Sessile."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from functorch.compile import min_cut_rematerialization_partition
from torch._dynamo.backends.common import aot_autograd
from torch.fx import GraphModule, Node

from sessile._dynamo.attention import keep_attention_whole, recompute_attention
from sessile._dynamo.decompositions import decompositions
from sessile._dynamo.partition import Partition
from sessile._dynamo.saved import find_cuts, save_channels_last
from sessile._error import Error
from sessile._model import check_target, check_threads
from sessile._signature import quoted

OPTIONS = ("bf16", "freeze", "target", "tf32", "threads")

_reported: set[str] = set()


def compile_module(
    module: GraphModule,
    examples: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """`mode` names settings of Inductor's, and changes nothing."""
    choices = dict(options or {})
    if unknown := [name for name in choices if name not in OPTIONS]:
        raise Error(f"unknown option {quoted(unknown)}: there are {quoted(OPTIONS)}")
    check_target(choices.get("target", "cpu"))
    check_threads(choices.get("threads"))
    freezes = choices.pop("freeze", True)

    def forward(graph: GraphModule, examples: Sequence[Any]) -> Any:
        return _compile(Partition(graph), set(), choices, False)

    def backward(graph: GraphModule, examples: Sequence[Any]) -> Any:
        return _compile(Partition(graph, find_cuts(graph)), set(), choices, False)

    def for_inference(graph: GraphModule, examples: Sequence[Any]) -> Any:
        recompute_attention(graph)  # `torch.func.grad` gives both passes in one graph.
        return _compile(Partition(graph), _weights_of(graph) if freezes else set(), choices, True)

    keep_attention_whole(module, str(choices.get("target")).startswith(("cuda", "opencl")))
    compiled: Callable[..., Any] = aot_autograd(
        fw_compiler=forward,
        bw_compiler=backward,
        inference_compiler=for_inference,
        decompositions=decompositions(),
        partition_fn=_divide,
        keep_inference_input_mutations=True,
    )(module, examples)
    return compiled


def _divide(joint: GraphModule, *arguments: Any, **options: Any) -> Any:
    """Into the forward and the backward graph."""
    recompute_attention(joint)
    forward, backward = min_cut_rematerialization_partition(joint, *arguments, **options)
    save_channels_last(forward, backward, options["num_fwd_outputs"])
    return forward, backward


def _weights_of(module: GraphModule) -> set[Node]:
    """The parameters and buffers that the graph does not write."""
    inputs = module.graph.find_nodes(op="placeholder")
    static = torch._guards.TracingContext.get().fw_metadata.static_input_indices
    writes = module.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    return {inputs[position] for position in static} - {node.args[0] for node in writes}


def _compile(
    partition: Partition, weights: set[Node], options: dict[str, Any], recycles: bool
) -> Any:
    for name, reason in partition.refusals.items():
        if name not in _reported:
            _reported.add(name)
            warnings.warn(f"Sessile leaves {name} to PyTorch: {reason}", stacklevel=2)
    return partition.build(weights, options, recycles)
