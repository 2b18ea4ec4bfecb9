"""Puts Sessile's operators for attention in the place of those that would save or store scores."""

import functools
import math
import operator
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.nn import functional

from sessile._dynamo.attention_operators import attention, gpu_attention

aten = torch.ops.aten

MOST_DRAWS = 1 << 26
"""PyTorch draws a mask up to this size, so that a seed gives eager mode's results."""
WIDEST_GPU_HEAD = 128
"""A GPU would store the scores of wider ones."""
GPU_TYPES = torch.float32, torch.float16, torch.bfloat16


def _are_regular(query: Tensor, key: Tensor, value: Tensor, has_groups: bool) -> bool:
    return (
        all(each.dim() == 4 and each.dtype == query.dtype for each in (query, key, value))
        and query.shape[0] == key.shape[0] == value.shape[0]
        and (has_groups or query.shape[1] == key.shape[1] == value.shape[1])
    )


def _suits_gpu(query: Tensor, key: Tensor, value: Tensor, probability: float) -> bool:
    """Only PyTorch's CUDA kernels can draw the masks that they do in eager mode."""
    return (
        torch.is_grad_enabled()
        and any(each.requires_grad for each in (query, key, value))
        and query.dtype in GPU_TYPES
        and all(int(each.shape[3]) <= WIDEST_GPU_HEAD for each in (query, value))
        and (query.is_cpu or probability == 0)
    )


def _autocast(tensor: Any) -> Any:
    if tensor is None or tensor.dtype not in GPU_TYPES:
        return tensor
    kind = tensor.device.type
    return tensor.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else tensor


def _draw(query: Tensor, key: Tensor, probability: float) -> Any:
    shape = (*query.shape[:3], key.shape[2])
    if math.prod(shape) <= MOST_DRAWS:
        return aten.bernoulli.p(torch.empty(shape, dtype=torch.bool, device="cpu"), 1 - probability)
    return aten.randint.default(1 << 62, (*shape[:3], 1), device="cpu")


@functools.cache
def _replacements(has_gpu_target: bool) -> dict[Any, Callable[..., Any]]:
    def attend(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Any:
        is_for_gpu = has_gpu_target or query.is_cuda
        if is_for_gpu:
            query, key, value, attn_mask = map(_autocast, (query, key, value, attn_mask))
        operands = query, key, value
        if not (
            isinstance(dropout_p, int | float)
            and 0 <= dropout_p < 1
            and isinstance(scale, int | float | None)
            and _are_regular(*operands, enable_gqa)
            # The transforms of `torch.func` cannot differentiate or batch a custom operator.
            and not torch._C._are_functorch_transforms_active()
            and not (attn_mask is not None and attn_mask.requires_grad)
            and (
                _suits_gpu(*operands, dropout_p)
                if is_for_gpu
                # On a CPU, PyTorch spells attention with dropout out, and saves its weights.
                else dropout_p > 0 and query.is_cpu and not torch.is_autocast_enabled("cpu")
            )
        ):
            return functional.scaled_dot_product_attention(
                *operands, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
            )
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            attn_mask = query.new_zeros(attn_mask.shape).masked_fill(~attn_mask, -torch.inf)
        keeps = _draw(query, key, dropout_p) if dropout_p else None
        arguments = *operands, attn_mask, keeps, dropout_p, is_causal, scale
        return gpu_attention(*arguments)[0] if is_for_gpu else attention(*arguments)

    def attend_with_heads(*arguments: Any, **options: Any) -> Any:
        """PyTorch's own function for `nn.MultiheadAttention`, with the attention above in it."""
        usual = functional.multi_head_attention_forward
        names = usual.__globals__ | {
            "scaled_dot_product_attention": attend,
            # It would start again from the usual function.
            "has_torch_function": lambda _: False,
        }
        return types.FunctionType(usual.__code__, names, None, usual.__defaults__)(
            *arguments, **options
        )

    return {
        functional.scaled_dot_product_attention: attend,
        functional.multi_head_attention_forward: attend_with_heads,
    }


def keep_attention_whole(module: GraphModule, has_gpu_target: bool) -> None:
    """For a graph from Dynamo."""
    for usual, own in _replacements(has_gpu_target).items():
        for node in module.graph.find_nodes(op="call_function", target=usual):
            node.target = own
    module.recompile()


def _named_arguments(node: Node) -> dict[str, Any]:
    parameters = node.target._schema.arguments
    named = {each.name: each.default_value for each in parameters}
    return named | dict(zip(named, node.args, strict=False)) | dict(node.kwargs)


def recompute_attention(joint: GraphModule) -> None:
    """Frees the forward pass from giving the logarithms of its sums, so that it can run online."""
    forward = aten._scaled_dot_product_flash_attention_for_cpu.default
    backward = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
    for node in joint.graph.find_nodes(op="call_function", target=backward):
        given = _named_arguments(node)
        logarithms = given["logsumexp"]
        source = logarithms.args[0] if logarithms.target is operator.getitem else logarithms
        if source.target is forward and _named_arguments(source).items() <= given.items():
            node.target = torch.ops.sessile.attention_backward.default
            node.args, node.kwargs = (
                tuple(given.get(each.name) for each in node.target._schema.arguments),
                {},
            )
    joint.graph.eliminate_dead_code()
    joint.recompile()
