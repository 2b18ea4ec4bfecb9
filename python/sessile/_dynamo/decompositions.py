"""The operators that PyTorch spells out in others before Sessile sees them."""

import functools
from typing import Any

import torch
from torch import Tensor, _decomp
from torch.nn import functional

from sessile._dynamo.translation import SUPPORTED, name_of

aten = torch.ops.aten

BEYOND_CORE = (
    "_batch_norm_no_update _batch_norm_with_update_functional batch_norm_backward "
    "_euclidean_dist _fused_rms_norm _log_softmax_backward_data _native_batch_norm_legit "
    "_native_batch_norm_legit_functional _softmax_backward_data _upsample_nearest_exact1d "
    "_upsample_nearest_exact2d _upsample_nearest_exact3d aminmax as_strided_copy col2im "
    "dist elu embedding_dense_backward gelu_backward grid_sampler_2d hardtanh_backward im2col "
    "leaky_relu linalg_vector_norm max_unpool2d max_unpool3d narrow_copy "
    "native_batch_norm_backward native_dropout_backward native_group_norm_backward "
    "native_layer_norm_backward nll_loss2d_forward upsample_bicubic2d upsample_bilinear2d "
    "upsample_linear1d upsample_trilinear3d"
)


def _dropout(values: Tensor, probability: float, train: bool | None) -> Any:
    """Only the draw stays in PyTorch, so a seed gives the same mask as in eager mode."""
    if train is False or probability == 1:
        keeps = train is False
        return values * keeps, torch.full_like(values, keeps, dtype=torch.bool)
    shaped = torch.empty_like(values)
    blank = torch.empty_strided(
        shaped.shape, shaped.stride(), dtype=torch.bool, device=values.device
    )
    mask = aten.bernoulli.p(blank, 1 - probability)
    return values * mask * (1 / (1 - probability)), mask


def _unpool(usual: Any, values: Tensor, indices: Tensor, *sizes: Any) -> Any:
    """A negative index must be out of range, and not count from the end."""
    return usual(values, indices.masked_fill(indices < 0, 2**61), *sizes)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    weight: Tensor,
    bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    gives_weights: bool = True,
    averages: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The fused operator that `nn.MultiheadAttention` calls for inference."""
    parts = zip((query, key, value), weight.chunk(3), bias.chunk(3), strict=True)
    query, key, value = (
        functional.linear(*part).unflatten(-1, (heads, -1)).transpose(1, 2) for part in parts
    )
    scores = query @ key.mT * (width // heads) ** -0.5
    if mask is not None:
        hides_keys = mask_type == 1 and mask.dim() == 2
        scores = scores.masked_fill(
            (mask[:, None, None] if hides_keys else mask).bool(), -torch.inf
        )
    weights = scores.softmax(-1)
    result = functional.linear((weights @ value).transpose(1, 2).flatten(2), out_weight, out_bias)
    return result, (weights.mean(1) if averages else weights) if gives_weights else None


def _encoder_layer(x: Tensor, *given: Any) -> Tensor:
    """The same for `nn.TransformerEncoderLayer`."""
    attention, (uses_gelu, norms_first, epsilon), norms = given[:6], given[6:9], given[9:13]
    network, (mask, mask_type) = given[13:17], (*given[17:], None, None)[:2]

    def attend(y: Tensor) -> Tensor:
        return _attention(y, y, y, *attention, mask, False, False, mask_type)[0]  # type: ignore[call-arg]

    def feed_forward(y: Tensor) -> Tensor:
        y = functional.linear(y, *network[:2])
        return functional.linear(functional.gelu(y) if uses_gelu else y.relu(), *network[2:])

    for block, affine in ((attend, norms[:2]), (feed_forward, norms[2:])):
        if norms_first:
            x = x + block(functional.layer_norm(x, x.shape[-1:], *affine, epsilon))
        else:
            x = functional.layer_norm(x + block(x), x.shape[-1:], *affine, epsilon)
    return x


@functools.cache
def decompositions() -> dict[Any, Any]:
    table = {
        **_decomp._core_aten_decompositions_post_autograd(),
        **_decomp.get_decompositions([getattr(aten, name) for name in BEYOND_CORE.split()]),
        aten.native_dropout.default: _dropout,
        aten._native_multi_head_attention.default: _attention,
        aten._transformer_encoder_layer_fwd.default: _encoder_layer,
    }
    for unpool in aten.max_unpool2d.default, aten.max_unpool3d.default:
        table[unpool] = functools.partial(_unpool, table[unpool])
    return {
        operator: decomposition
        for operator, decomposition in table.items()
        if name_of(operator) not in SUPPORTED and operator is not aten.bernoulli.p
    }
