"""Attention for training, as two operators that save nothing but their operands for each other."""

import math
import operator
import types
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.nn import functional

from sessile._error import Error

aten = torch.ops.aten

MOST_DRAWS = 1 << 26
"""PyTorch draws a mask up to this size, so that a seed gives eager mode's results."""


def _shape_of_scores(query: Tensor, key: Tensor) -> tuple[int, ...]:
    return (*query.shape[:3], key.shape[2])


def _spelled_out(query: Tensor, key: Tensor, value: Tensor, *options: Any) -> Tensor:
    """For the rare call that Sessile leaves to PyTorch."""
    mask, keeps, probability, is_causal, scale = options
    if keeps is not None and keeps.dtype != torch.bool:
        raise Error(
            f"attention with dropout on more than {MOST_DRAWS} scores could not be compiled"
        )
    result: Tensor = aten._scaled_dot_product_attention_math(
        query, key, value, mask, probability, is_causal, keeps, scale=scale, enable_gqa=True
    )[0]
    return result.contiguous()


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    keeps: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
) -> Tensor:
    return _spelled_out(query, key, value, attn_mask, keeps, dropout_p, is_causal, scale)


def _attention_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    keeps: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    options = attn_mask, keeps, dropout_p, is_causal, scale
    gradients = torch.func.vjp(
        lambda *operands: _spelled_out(*operands, *options), query, key, value
    )[1](grad_out)
    first, second, third = map(
        Tensor.copy_, _blank_gradients(grad_out, query, key, value), gradients
    )
    return first, second, third


def _blank_result(query: Tensor, key: Tensor, value: Tensor, *options: Any) -> Tensor:
    return query.new_empty((*query.shape[:3], value.shape[3]))


def _blank_gradients(grad_out: Tensor, *operands: Any) -> tuple[Tensor, ...]:
    """With the heads side by side, as projections give and take them."""
    return tuple(
        torch.empty_permuted(each.shape, (0, 2, 1, 3), dtype=each.dtype, device=each.device)
        for each in operands[:3]
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.options = inputs[5:]


def _backward(context: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
    return *attention_backward(cotangent, *context.saved_tensors, *context.options), *[None] * 5


attention = torch.library.custom_op("sessile::attention", _attention, mutates_args=())
attention_backward = torch.library.custom_op(
    "sessile::attention_backward", _attention_backward, mutates_args=()
)
attention.register_fake(_blank_result)
attention_backward.register_fake(_blank_gradients)
attention.register_autograd(_backward, setup_context=_save)


def _attend_with_dropout(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """On a CPU, PyTorch spells attention with dropout out, and saves its weights."""
    operands = query, key, value
    if not (
        isinstance(dropout_p, float)
        and 0 < dropout_p < 1
        and isinstance(scale, float | None)
        and all(each.is_cpu and each.dim() == 4 and each.dtype == query.dtype for each in operands)
        and not torch.is_autocast_enabled("cpu")
        and query.shape[0] == key.shape[0] == value.shape[0]
        and (enable_gqa or query.shape[1] == key.shape[1] == value.shape[1])
        and not (attn_mask is not None and attn_mask.requires_grad)
    ):
        return functional.scaled_dot_product_attention(
            *operands, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = query.new_zeros(attn_mask.shape).masked_fill(~attn_mask, -torch.inf)
    shape = _shape_of_scores(query, key)
    if math.prod(shape) <= MOST_DRAWS:
        keeps = aten.bernoulli.p(torch.empty(shape, dtype=torch.bool, device="cpu"), 1 - dropout_p)
    else:
        keeps = aten.randint.default(1 << 62, (*shape[:3], 1), device="cpu")
    result: Tensor = attention(*operands, attn_mask, keeps, dropout_p, is_causal, scale)
    return result


def _attend_with_heads(*arguments: Any, **options: Any) -> Any:
    """PyTorch's own function for `nn.MultiheadAttention`, with the attention above in it."""
    usual = functional.multi_head_attention_forward
    names = usual.__globals__ | {
        "scaled_dot_product_attention": _attend_with_dropout,
        # It would start again from the usual function.
        "has_torch_function": lambda _: False,
    }
    return types.FunctionType(usual.__code__, names, None, usual.__defaults__)(
        *arguments, **options
    )


def keep_attention_whole(module: GraphModule) -> None:
    """For a graph from Dynamo."""
    for usual, own in (
        (functional.scaled_dot_product_attention, _attend_with_dropout),
        (functional.multi_head_attention_forward, _attend_with_heads),
    ):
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
