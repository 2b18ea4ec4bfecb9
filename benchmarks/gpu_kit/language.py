"""BERT and a Llama-style decoder, in nothing but PyTorch and as its users would tune them."""

import torch
from torch import Tensor, nn
from torch.nn import functional

import workloads

LAYERS = 4
VOCABULARY = 32_000
CACHES = tuple(f"{kind}{layer}" for layer in range(LAYERS) for kind in ("keys", "values"))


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


class Llama(nn.Module):
    """Four layers with the sizes of Llama 3.2 1B. It gives the next logits, and the caches."""

    def __init__(self, width: int = 2048) -> None:
        super().__init__()
        self.words, self.norm = nn.Embedding(VOCABULARY, width), nn.RMSNorm(width, 1e-5)
        nn.init.normal_(self.words.weight, std=0.02)
        self.layers = nn.ModuleList(Layer(width, 32, 8, 4 * width, False) for _ in range(LAYERS))

    def forward(self, tokens: Tensor, *past: Tensor) -> tuple[Tensor, ...]:
        """A decode step also takes its position and the caches."""
        x, caches = self.words(tokens), []
        for number, layer in enumerate(self.layers):
            if past:
                x, *cache = layer(x, *past[2 * number + 1 : 2 * number + 3], past[0])
            else:
                x, *cache = layer.prompt(x, torch.arange(x.shape[1], device=x.device))
            caches += cache
        return functional.linear(self.norm(x[:, -1]), self.words.weight), *caches


class FourBitLinear(nn.Module):
    """Codes in blocks of 32, each with a scale."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        shape = outputs, inputs // 32
        self.register_buffer("codes", torch.randint(1, 16, (*shape, 32), dtype=torch.uint8))
        self.register_buffer("scales", (torch.rand(*shape, 1) + 0.5) / (8 * inputs**0.5))
        self.dense: Tensor | None = None
        """PyTorch is timed on the decoded weights."""

    def decoded(self) -> Tensor:
        return (((self.codes & 15).to(self.scales.dtype) - 8) * self.scales).flatten(1)

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.decoded() if self.dense is None else self.dense)


def in_four_bits(module: nn.Module) -> nn.Module:
    for parent in list(module.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.Linear):
                setattr(parent, name, FourBitLinear(child.in_features, child.out_features))
    return module


class TrainingStep(nn.Module):
    """One step of descent on a transformer's feed-forward blocks. It gives the weights' changes."""

    def forward(self, x: Tensor, wanted: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        def loss(weights: tuple[Tensor, ...]) -> Tensor:
            y = x
            for first in range(0, len(weights), 4):
                gain, up, bias, down = weights[first : first + 4]
                hidden = functional.linear(functional.layer_norm(y, gain.shape, gain), up, bias)
                y = y + functional.linear(functional.gelu(hidden), down)
            return (y - wanted).float().square().mean()

        return tuple(-0.1 * each for each in torch.func.grad(loss)(weights))


def training_inputs(rows: int, width: int = 768) -> dict[str, Tensor]:
    inputs = {name: torch.randn(rows, width) for name in ("x", "wanted")}
    for layer in range(LAYERS):
        shapes = (width,), (4 * width, width), (4 * width,), (width, 4 * width)
        for name, shape in zip(("gain", "up", "bias", "down"), shapes, strict=True):
            inputs[f"{name}{layer}"] = torch.randn(shape) / (shape[-1] ** 0.5 if shape[1:] else 1)
    return inputs


def prompt_inputs(length: int) -> dict[str, Tensor]:
    return {"tokens": torch.randint(VOCABULARY, (1, length))}


def decode_inputs(batch: int, context: int) -> dict[str, Tensor]:
    return {
        "tokens": torch.randint(VOCABULARY, (batch, 1)),
        "position": torch.tensor([context - 1]),
        **{name: torch.randn(batch, 8, context, 64) for name in CACHES},
    }
