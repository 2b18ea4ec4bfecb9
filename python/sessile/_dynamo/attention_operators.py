"""Attention for training, as operators that save no scores for their gradients."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sessile._error import Error

aten = torch.ops.aten


def _spelled_out(query: Tensor, key: Tensor, value: Tensor, *options: Any) -> Tensor:
    """For the rare call that Sessile leaves to PyTorch."""
    mask, keeps, probability, is_causal, scale = options
    if keeps is not None and keeps.dtype != torch.bool:
        raise Error("attention that draws its own dropout mask could not be compiled")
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


def _gpu_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    keeps: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """It also gives each row's base and factor: a weight is `exp(score - base) * factor`."""
    keys = key.float().repeat_interleave(query.shape[1] // key.shape[1], 1)
    scores = query.float() @ keys.mT * (query.shape[3] ** -0.5 if scale is None else scale)
    if attn_mask is not None:
        scores = scores + attn_mask
    if is_causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)
    bases = scores.amax(3, True).clamp(min=torch.finfo(torch.float32).min)
    factors = 1 / (scores - bases).exp().sum(3, True).clamp(min=1)
    options = attn_mask, keeps, dropout_p, is_causal, scale
    return _spelled_out(query, key, value, *options), bases, factors


def _gpu_attention_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    keeps: Tensor | None,
    out: Tensor,
    bases: Tensor,
    factors: Tensor,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    options = attn_mask, keeps, dropout_p, is_causal, scale
    return _attention_backward(grad_out, query, key, value, *options)


def _blank_results(query: Tensor, *others: Any) -> tuple[Tensor, ...]:
    rows = (query.new_empty((*query.shape[:3], 1), dtype=torch.float32) for _ in range(2))
    return _blank_result(query, *others), *rows


def _register(
    name: str, forward: Callable[..., Any], backward: Callable[..., Any], blank: Callable[..., Any]
) -> torch.library.CustomOpDef:
    """The backward operator also takes the forward one's results, if that has several."""
    operator = torch.library.custom_op(f"sessile::{name}", forward, mutates_args=())
    gradient = torch.library.custom_op(f"sessile::{name}_backward", backward, mutates_args=())

    def save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        results = output if isinstance(output, tuple) else ()
        ctx.save_for_backward(*inputs[:5], *results)
        ctx.mark_non_differentiable(*results[1:])
        ctx.options = inputs[5:]

    def differentiate(context: Any, cotangent: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
        return *gradient(cotangent, *context.saved_tensors, *context.options), *[None] * 5

    operator.register_fake(blank)
    gradient.register_fake(_blank_gradients)
    operator.register_autograd(differentiate, setup_context=save)
    return operator


attention = _register("attention", _attention, _attention_backward, _blank_result)
gpu_attention = _register("gpu_attention", _gpu_attention, _gpu_attention_backward, _blank_results)
