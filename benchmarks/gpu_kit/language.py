"""BERT and Llama-style decoders, in nothing but PyTorch and as its users would tune them."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

import workloads


class Attention(nn.Module):
    def __init__(self, is_causal: bool) -> None:
        super().__init__()
        self.is_causal = is_causal

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return functional.scaled_dot_product_attention(q, k, v, is_causal=self.is_causal)


class BertLayer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.attention_norm = nn.LayerNorm(width, 1e-12)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.output_norm = nn.LayerNorm(width, 1e-12)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        q, k, v = (
            each(x).unflatten(2, (self.heads, -1)).transpose(1, 2)
            for each in (self.query, self.key, self.value)
        )
        attended = functional.scaled_dot_product_attention(q, k, v, mask)
        x = self.attention_norm(x + self.out(attended.transpose(1, 2).flatten(2)))
        return self.output_norm(x + self.down(functional.gelu(self.up(x))))


class Bert(nn.Module):
    def __init__(self, width: int = 768, heads: int = 12, layers: int = 12) -> None:
        super().__init__()
        self.words, self.places, self.kinds = (nn.Embedding(n, width) for n in (30_522, 512, 2))
        self.norm = nn.LayerNorm(width, 1e-12)
        self.layers = nn.ModuleList(BertLayer(width, heads) for _ in range(layers))

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        places = torch.arange(tokens.shape[1], device=tokens.device)
        x = self.norm(self.words(tokens) + self.kinds.weight[0] + self.places(places))
        is_visible = mask[:, None, None].bool()
        for layer in self.layers:
            x = layer(x, is_visible)
        return x


def bert_inputs(batch: int, length: int) -> dict[str, Tensor]:
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[-1, -5:] = 0
    return {"tokens": torch.randint(5, 1000, (batch, length)), "mask": mask}


class Layer(workloads.DecodeLayer):
    """Without a cache it takes a prompt. Each form is one that PyTorch has a fused kernel for."""

    def attend(self, q: Tensor, keys: Tensor, values: Tensor, position: Tensor) -> Tensor:
        # The heads of a group are the queries of one head, which then reads its keys once.
        grouped = q.reshape(q.shape[0], self.kv_heads, -1, self.head)
        is_visible = (torch.arange(keys.shape[2], device=q.device) <= position)[None]
        mask = None if self.append else is_visible
        return functional.scaled_dot_product_attention(grouped, keys, values, mask).reshape(q.shape)

    def prompt(self, x: Tensor, positions: Tensor) -> tuple[Tensor, ...]:
        q, k, v = self.project(x, positions)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self.feed_forward(x, attended), k, v


def layer_inputs(width: int, append: bool, batch: int, context: int) -> dict[str, Tensor]:
    return {
        "x": torch.randn(batch, 1, width),
        **{name: torch.randn(batch, 8, context, width // 32) for name in ("keys", "values")},
        "position": torch.tensor([context if append else context - 1]),
    }


class Shape(NamedTuple):
    width: int
    heads: int
    groups: int
    hidden: int
    layers: int
    vocabulary: int

    @property
    def caches(self) -> tuple[str, ...]:
        kinds = "keys", "values"
        return tuple(f"{kind}{layer}" for layer in range(self.layers) for kind in kinds)

    def prompt_inputs(self, length: int, batch: int = 1) -> dict[str, Tensor]:
        return {"tokens": torch.randint(self.vocabulary, (batch, length))}

    def decode_inputs(self, batch: int, context: int) -> dict[str, Tensor]:
        cache = batch, self.groups, context, self.width // self.heads
        return {
            **self.prompt_inputs(1, batch),
            "position": torch.tensor([context - 1]),
            **{name: torch.randn(cache) for name in self.caches},
        }


class Llama(nn.Module):
    """It gives the next logits, and the caches."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.words = nn.Embedding(shape.vocabulary, shape.width)
        self.layers = nn.ModuleList(Layer(*shape[:4], False) for _ in range(shape.layers))
        self.norm = nn.RMSNorm(shape.width, 1e-5)
        self.output = nn.Linear(shape.width, shape.vocabulary, bias=False)

    def states(self, tokens: Tensor, *past: Tensor) -> tuple[Tensor, list[Tensor]]:
        x, caches = self.words(tokens), []
        for number, layer in enumerate(self.layers):
            if past:
                x, *cache = layer(x, *past[2 * number + 1 : 2 * number + 3], past[0])
            else:
                x, *cache = layer.prompt(x, torch.arange(x.shape[1], device=x.device))
            caches += cache
        return x, caches

    def forward(self, tokens: Tensor, *past: Tensor) -> tuple[Tensor, ...]:
        """A decode step also takes its position and the caches."""
        x, caches = self.states(tokens, *past)
        return self.output(self.norm(x[:, -1])), *caches


class LlamaLoss(Llama):
    def forward(self, tokens: Tensor, *past: Tensor) -> tuple[Tensor, ...]:
        logits = self.output(self.norm(self.states(tokens)[0])).float()
        return (functional.cross_entropy(logits.flatten(0, 1), tokens.roll(-1, 1).flatten()),)
