"""Answers a question with SmolLM2-135M-Instruct, greedily, updating its key/value cache in place.

    pip install torch transformers onnx onnxscript
    python examples/text_generation.py "What is a barnacle?" --check

The first use downloads the model, 270 MB, from huggingface.co, and exports it to ONNX, which takes
a few minutes. PyTorch only exports, and with --check generates the same answer for comparison.
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import sessile

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
CACHE_LENGTH = 512  # The prompt and the answer together.


class FixedCache:
    """Takes the place of the cache of transformers: the keys, then the values, of each layer."""

    def __init__(self, tensors: list[torch.Tensor], positions: torch.Tensor) -> None:
        self.tensors = list(tensors)
        self.positions = positions

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, layer: int, *_: Any, **__: Any
    ) -> list[torch.Tensor]:
        for slot, entries in enumerate((keys, values), 2 * layer):
            self.tensors[slot] = self.tensors[slot].index_copy(2, self.positions, entries)
        return self.tensors[2 * layer : 2 * layer + 2]


class Step(torch.nn.Module):
    """Any number of new tokens through a Llama model. Gives the next one's logits and the cache."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.decoder, self.head = model.model, model.lm_head

    def forward(
        self, tokens: torch.Tensor, positions: torch.Tensor, tensors: list[torch.Tensor]
    ) -> tuple[torch.Tensor, ...]:
        cache = FixedCache(tensors, positions)
        is_later = torch.arange(tensors[0].shape[2]) > positions[:, None]
        mask = torch.where(is_later, -torch.inf, 0.0)
        states = self.decoder.embed_tokens(tokens[None])
        rotation = self.decoder.rotary_emb(states, positions[None])
        for layer in self.decoder.layers:
            states = layer(
                states, attention_mask=mask, position_embeddings=rotation, past_key_values=cache
            )
        return self.head(self.decoder.norm(states[0, -1])), *cache.tensors


def load_original() -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(
        REPOSITORY, dtype=torch.float32, attn_implementation="eager"
    )


def cache_shapes(config: Any) -> dict[str, tuple[int, ...]]:
    shape = (1, config.num_key_value_heads, CACHE_LENGTH, config.head_dim)
    layers = range(config.num_hidden_layers)
    return {f"{kind}_{layer}": shape for layer in layers for kind in ("keys", "values")}


def export(model: Any, folder: Path) -> None:
    """Writes model.onnx and its weights into a new folder, which appears only when it is whole."""
    shapes = cache_shapes(model.config)
    cache = [torch.zeros(shape) for shape in shapes.values()]
    count = {0: torch.export.Dim("count", max=CACHE_LENGTH)}
    folder.parent.mkdir(parents=True, exist_ok=True)
    with torch.no_grad(), tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        draft = Path(scratch, "draft")
        draft.mkdir()
        torch.onnx.export(
            Step(model).eval(),
            (torch.arange(3), torch.arange(3), cache),
            draft / "model.onnx",
            input_names=["tokens", "positions", *shapes],
            output_names=["logits", *(f"next_{name}" for name in shapes)],
            dynamic_shapes=(count, count, [None] * len(cache)),
            verbose=False,
        )
        draft.rename(folder)


class Generator:
    def __init__(self, folder: Path, config: Any) -> None:
        self.config = config
        path, donate = folder / "model.onnx", list(cache_shapes(config))
        # The prompt has any length. Each later step has one token, and gets kernels made for that.
        self.prefill = sessile.compile(path, donate=donate)
        self.decode = sessile.compile(
            path, donate=donate, shapes={"tokens": (1,), "positions": (1,)}
        )

    def generate(self, prompt: list[int], count: int) -> Iterator[int]:
        """Up to `count` tokens, as far as the cache has room for what precedes them."""
        cache = [np.zeros(shape, np.float32) for shape in cache_shapes(self.config).values()]
        tokens, start = prompt, 0
        for _ in range(min(count, CACHE_LENGTH + 1 - len(prompt))):
            positions = np.arange(start, start + len(tokens))
            model = self.decode if start > 0 else self.prefill
            logits, *cache = model.run([np.array(tokens), positions, *cache])
            tokens, start = [int(logits.argmax())], start + len(tokens)
            yield tokens[0]
            if tokens[0] == self.config.eos_token_id:
                return


def generate_with_transformers(model: Any, prompt: list[int], count: int) -> list[int]:
    tokens = torch.tensor([prompt])
    whole = model.generate(
        tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=count, do_sample=False
    )
    return list(whole[0, len(prompt) :].tolist())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("question", nargs="?", default="What is a barnacle?")
    parser.add_argument("--tokens", type=int, default=64, help="the most tokens to generate")
    parser.add_argument("--folder", type=Path, default="build/smollm2", help="keeps the export")
    parser.add_argument("--check", action="store_true", help="compare with transformers")
    arguments = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(REPOSITORY)
    chat = [{"role": "user", "content": arguments.question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    if not 0 < arguments.tokens <= CACHE_LENGTH - len(prompt):
        parser.error(f"{len(prompt)} + {arguments.tokens} tokens must fit in {CACHE_LENGTH}")
    if not arguments.folder.exists():
        export(load_original(), arguments.folder)
    generator = Generator(arguments.folder, transformers.AutoConfig.from_pretrained(REPOSITORY))
    answer = list(generator.generate(prompt, arguments.tokens))
    print(tokenizer.decode(answer, skip_special_tokens=True))
    if arguments.check:
        expected = generate_with_transformers(load_original(), prompt, arguments.tokens)
        if answer != expected:
            raise SystemExit(f"transformers answers otherwise: {tokenizer.decode(expected)}")
        print(f"transformers gives the same {len(answer)} tokens.")


if __name__ == "__main__":
    main()
