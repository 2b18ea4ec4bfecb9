"""Generating text with a language model, as exporters write them."""

import math
import numbers
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from sessile import _native
from sessile._compile import compile_recipe
from sessile._error import Error
from sessile._recipe import Recipe
from sessile._signature import Array, Port, Signature, quoted
from sessile._source import Source, read_model

PAST = re.compile(r"past(?:_key_values)?(\W.*|_.*)")
OTHER_INPUTS = ("input_ids", "attention_mask", "position_ids", "use_cache_branch")
LONGEST_PIECE = 512
"""A longer prompt is taken in pieces, which bounds the memory of a run."""


class Decoder:
    """A language model with a key/value cache. Several threads may generate with it at once.

    Args:
        source: As for `sessile.compile`.
        **options: Those of `sessile.compile`. The caches are donated in any case.

    Raises:
        Error: The model cannot be compiled, or has a port that no exporter's name explains.
    """

    __module__ = "sessile"

    def __init__(self, source: Source, **options: Any) -> None:
        graph, origin = read_model(source, options.pop("shapes", None))
        graph = graph.with_required_sizes()
        signature = Signature(graph)
        outputs = [port.name for port in signature.outputs]
        self._inputs = signature.inputs
        self._presents = {
            port.name: outputs.index(_present_for(port, outputs))
            for port in signature.inputs
            if port.name not in OTHER_INPUTS
        }
        if "input_ids" not in (port.name for port in signature.inputs):
            raise Error("the model has no input 'input_ids'")
        if "logits" not in outputs:
            raise Error(f"the model has no output 'logits', but {quoted(outputs)}")
        self._logits = outputs.index("logits")
        shape = signature.outputs[self._logits].shape
        if len(shape) not in (2, 3):
            raise Error(f"output 'logits': expected 2 or 3 dimensions, found {len(shape)}")
        self._vocabulary = shape[-1] if isinstance(shape[-1], int) else math.inf
        if len(shape) == 3:
            graph = graph.with_last_position(self._logits, 1)
        self._empty = {
            port.name: _empty_cache(port)
            for port in signature.inputs
            if port.name in self._presents
        }
        options["donate"] = [*options.get("donate", ()), *self._presents]
        self._model = compile_recipe(Recipe(origin), graph, options)
        model = self._model
        self._keeps_caches = model._is_on_gpu and not (model._others or model._signature.is_encoded)

    def generate(
        self,
        prompt_tokens: Iterable[int],
        max_new_tokens: int = 256,
        temperature: float = 0,
        top_p: float = 1,
        seed: int | None = None,
        stop: Iterable[int] = (),
    ) -> Iterator[int]:
        """Yield each new token as soon as it is known.

        Args:
            prompt_tokens: At least one.
            max_new_tokens: The most tokens to yield.
            temperature: Zero takes the likeliest token.
            top_p: Draw among the likeliest tokens that together have this probability.
            seed: Of the draws.
            stop: Tokens that end the text, and are not yielded.
        """
        prompt = _tokens(prompt_tokens, "prompt_tokens")
        if not prompt:
            raise Error("the prompt is empty")
        if outside := [token for token in prompt if not 0 <= token < self._vocabulary]:
            raise Error(
                f"token {outside[0]} is outside the vocabulary of {self._vocabulary} tokens"
            )
        if not isinstance(max_new_tokens, numbers.Integral) or max_new_tokens < 0:
            raise Error(f"max_new_tokens must be a count, but is {max_new_tokens!r}")
        if not isinstance(temperature, numbers.Real) or not 0 <= temperature < math.inf:
            raise Error(f"temperature must be zero or more, but is {temperature!r}")
        if not isinstance(top_p, numbers.Real) or not 0 < top_p <= 1:
            raise Error(f"top_p must be above 0 and at most 1, but is {top_p!r}")
        ends, random = set(_tokens(stop, "stop")), np.random.default_rng(seed)

        def generate_tokens() -> Iterator[int]:
            caches, tokens, done = dict(self._empty), prompt, 0
            piece = LONGEST_PIECE if caches else math.inf
            for _ in range(max_new_tokens):
                while tokens:
                    count = int(min(len(tokens), piece))
                    logits = self._step(tokens[:count], done, caches)
                    tokens, done = tokens[count:], done + count
                token = _choose(logits, temperature, top_p, random)
                if token in ends:
                    return
                yield token
                # A model without a cache reads the whole text again.
                prompt.append(token)
                tokens, done = ([token], done) if caches else (prompt, 0)

        return generate_tokens()

    def _step(self, tokens: list[int], done: int, caches: dict[str, Any]) -> Array:
        """The logits after these tokens, which follow so many. It replaces the caches."""
        total = done + len(tokens)
        given = {
            "input_ids": [tokens],
            "attention_mask": np.ones((1, total), np.int64),
            "position_ids": np.arange(done, total)[None],
            "use_cache_branch": [done > 0],
        }
        inputs = [
            caches[name] if name in caches else np.asarray(given[name], dtype)
            for name, dtype, _ in self._inputs
        ]
        try:
            outputs = self._run_on_gpu(inputs) if self._keeps_caches else self._model.run(inputs)
        except Error as error:
            if "out of range" not in str(error):
                raise
            raise Error(f"the model has no positions for {total} tokens: {error}") from None
        for name, position in self._presents.items():
            caches[name] = outputs[position]
        return outputs[self._logits].reshape(-1)

    def _run_on_gpu(self, inputs: list[Any]) -> list[Any]:
        """The caches stay there. One with room to spare comes and goes with its length."""
        compiled = self._model._compiled
        extensions, lengths = compiled.extensions(), []
        for position, _, _ in extensions:
            given = inputs[position]
            inputs[position], length = given if isinstance(given, tuple) else (given, -1)
            lengths.append(length)
        outputs, lengths = _native.run_keeping(compiled, inputs, lengths, self._logits)
        for (_, position, _), length in zip(extensions, lengths, strict=True):
            outputs[position] = outputs[position], length
        return outputs


def _present_for(port: Port, outputs: list[str]) -> str:
    past = PAST.fullmatch(port.name)
    names = [start + past[1] for start in ("present", "present_key_values")] if past else []
    for name in names:
        if name in outputs:
            return name
    raise Error(
        f"cannot place input {port.name!r}: expected one of {quoted(OTHER_INPUTS)}, "
        "or a cache such as 'past.0.key' with an output 'present.0.key'"
    )


def _empty_cache(port: Port) -> Array:
    """For one text. The length is the one open dimension that is not the batch."""
    is_open = [not isinstance(size, int) for size in port.shape]
    if not any(is_open[1:]):
        raise Error(f"cannot place input {port.name!r}: its length is not open")
    length = len(is_open) - 1 - is_open[::-1].index(True)
    if sum(is_open[:length]) > 1:
        raise Error(f"cannot place input {port.name!r}: only its batch and length may be open")
    shape = [size if isinstance(size, int) else 1 for size in port.shape]
    shape[length] = 0
    return np.zeros(shape, port.dtype)


def _tokens(given: Any, what: str) -> list[int]:
    tokens = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(tokens, Iterable) and not isinstance(tokens, str | bytes):
        tokens = list(tokens)
        if all(isinstance(token, numbers.Integral) for token in tokens):
            return list(map(int, tokens))
    raise Error(f"{what} must be a flat list of whole numbers")


def _choose(logits: Array, temperature: float, top_p: float, random: "np.random.Generator") -> int:
    best = int(logits.argmax())
    if not np.isfinite(logits[best]):
        raise Error(f"the model gave a logit of {logits[best]}")
    if temperature == 0:
        return best
    weights = np.exp((logits.astype(np.float64) - float(logits[best])) / temperature)
    order = np.argsort(-weights) if top_p < 1 else np.arange(len(weights))
    sums = np.cumsum(weights[order])
    kept = sums[np.searchsorted(sums, top_p * sums[-1])]
    return int(order[np.searchsorted(sums, random.random() * kept, side="right")])
