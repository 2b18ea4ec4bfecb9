"""Where a graph comes from, as data that another process can make the same graph of."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from sessile import _native
from sessile._signature import Array
from sessile._source import ModelSource

Argument = tuple[np.dtype[Any], tuple[int, ...], int | None]
"""A type and a shape, and the value of an integer that is used as a size."""


class NotationSource(NamedTuple):
    """A kernel's text, with the arguments of one call."""

    text: bytes
    constants: Mapping[str, Array]
    arguments: tuple[Argument, ...] = ()
    """For all inputs, constants included."""
    may_pad: bool = True

    @property
    def name(self) -> str:
        return " ".join(self.text.decode(errors="replace").split())[:200]

    @property
    def identity(self) -> object:
        arguments = [(dtype.name, shape, size) for dtype, shape, size in self.arguments]
        return self.text.split(), arguments, self.may_pad


class Gradient(NamedTuple):
    """The names of what is differentiated by, of the results, and of the new inputs."""

    parameters: tuple[str, ...]
    gradients: tuple[str, ...]
    cotangents: tuple[str, ...]


class Recipe(NamedTuple):
    source: ModelSource | NotationSource
    gradients: tuple[Gradient, ...] = ()
    lifted: tuple[str, ...] = ()
    """The weights that the gradients are taken by."""

    @property
    def name(self) -> str:
        return "the gradient of " * len(self.gradients) + self.source.name

    def build(self) -> tuple[_native.Graph, bool]:
        """The graph, and whether it fails where it would multiply an infinity by padding."""
        source, assumes_finite = self.source, False
        if isinstance(source, ModelSource):
            graph, weights = source.read(list(self.lifted))
        else:
            notation = _native.Notation(source.text)
            graph, assumes_finite = notation.lower(source.arguments, source.may_pad)
            weights = _native.Weights(list(source.constants), list(source.constants.values()))
        return self._differentiate(graph).with_constants(weights), assumes_finite

    def build_variant(self, route: Sequence[bool]) -> tuple[_native.Graph, bool]:
        """The graph that a route leads to, and whether it only answers a further question."""
        assert isinstance(self.source, ModelSource)
        graph, weights, is_question = self.source.read_variant(list(self.lifted), (), route)
        graph = graph if is_question else self._differentiate(graph)
        return graph.with_constants(weights), is_question

    def _differentiate(self, graph: _native.Graph) -> _native.Graph:
        for gradient in self.gradients:
            graph = graph.differentiate(*gradient)
        return graph
