"""A part of an FX graph that runs as one compiled model, on PyTorch's own memory."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import sympy
import torch
from torch.fx import Node

from sessile import _native
from sessile._dynamo.layout import Layout, address_of, layout_of, stored_shape
from sessile._dynamo.results import Result
from sessile._dynamo.translation import Feed, Translation, example_of
from sessile._dynamo.weights import Freezer
from sessile._error import Error
from sessile._locks import make_lock
from sessile._model import compile_graph, warn_if_all_on_host

Layouts = tuple[Layout | None, ...]


NOTES = (torch.Tensor.is_neg, torch.Tensor.is_conj, torch.Tensor._is_zerotensor)


def _spelled_out(tensor: torch.Tensor) -> torch.Tensor:
    """PyTorch can note that a tensor is negated, conjugated or zero, and leave its memory alone."""
    if tensor._is_zerotensor():
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return tensor.resolve_neg().resolve_conj()


def _meets_graphs(weights: list[torch.Tensor]) -> bool:
    """No watch sees the replay of a CUDA graph: neither of this call, nor of a step of training."""
    return torch.cuda.is_current_stream_capturing() or any(
        each.is_leaf and each.grad is not None for each in weights
    )


def _lies_as(layout: Layout | None, order: tuple[int, ...]) -> bool:
    return order == (layout.order if layout else tuple(sorted(order)))


class Members(NamedTuple):
    nodes: list[Node]
    inputs: list[Node]
    outputs: list[Node]
    sources: dict[sympy.Symbol, tuple[Node, int | None]]
    """For each symbol, a node that is it, or has it as the size of an axis."""


class Segment:
    """It is compiled when it is first called, and again for each new layout of its inputs."""

    def __init__(
        self,
        members: Members,
        weights: set[Node],
        updates: dict[Node, Node],
        device: torch.device,
        options: dict[str, Any],
        recycles: bool,
    ) -> None:
        self.members, self.updates, self.device = members, updates, device
        self.recycles = recycles
        self.options = {
            "target": device.type,
            "threads": min(torch.get_num_threads(), _native.default_threads()),
            "share_memory": True,
            **options,
        }
        if device.type == "cuda" and (self.options["target"] != "cuda" or device.index):
            raise Error(
                f"the target {self.options['target']!r} cannot run on tensors that are on {device}"
            )
        self.weights = [
            node
            for node in members.inputs
            if (node in weights or node.op == "get_attr")
            and all(isinstance(size, int) for size in example_of(node).shape)
        ]
        self.variables = [node for node in members.inputs if node not in set(self.weights)]
        self._freezer: Freezer[dict[Layouts, Program]] = Freezer(dict)
        self._unfrozen: dict[Layouts, Program] = {}
        self._lock = make_lock()

    def run(
        self, tensors: list[torch.Tensor], weights: list[torch.Tensor], symbols: list[Any]
    ) -> list[torch.Tensor]:
        with self._lock:
            may_freeze = weights and not (self.device.type == "cuda" and _meets_graphs(weights))
            found = self._freezer.find(weights) if may_freeze else None
            programs, are_frozen = found or (self._unfrozen, [False] * len(weights))
            if not all(are_frozen):
                tensors = [*tensors, *itertools.compress(weights, map(operator.not_, are_frozen))]
            if any(any(map(is_noted, tensors)) for is_noted in NOTES):
                tensors = list(map(_spelled_out, tensors))
            layouts = tuple(
                [
                    None if each.is_contiguous() else layout_of(each, bool(symbols))
                    for each in tensors
                ]
            )
            program = programs.get(layouts)
            if program is None:
                pairs = zip(self.weights, weights, strict=True)
                constants = dict(itertools.compress(pairs, are_frozen))
                program = programs[layouts] = Program(self, tensors, layouts, constants)
        return program.run(tensors, symbols)


class Program:
    def __init__(
        self,
        segment: Segment,
        tensors: list[torch.Tensor],
        layouts: Layouts,
        constants: dict[Node, torch.Tensor],
    ) -> None:
        members = segment.members
        inputs = [node for node in segment.variables + segment.weights if node not in constants]
        translation = Translation()
        for node, tensor in [*zip(inputs, tensors, strict=True), *constants.items()]:
            if tensor.dtype != example_of(node).dtype:
                raise Error(
                    f"{node.name} was traced as {example_of(node).dtype}, but is {tensor.dtype}"
                )
        for node, layout in zip(inputs, layouts, strict=True):
            translation.add_input(node, layout)
        constants = {
            node: each.detach().cpu() if each.is_cuda else each for node, each in constants.items()
        }
        for node, constant in constants.items():
            translation.add_input(
                node, layout_of(constant, False) if constant.dim() else None, constant
            )
        for node in members.nodes:
            translation.add(node)
        self._results = [Result(node, segment.recycles) for node in members.outputs]
        for node, result in zip(members.outputs, self._results, strict=True):
            translation.add_output(node, result.order)
        graph = translation.importer.finish()

        positions = {node: position for position, node in enumerate(inputs)}
        self._layouts, self._device, self._symbols = layouts, segment.device, list(members.sources)
        self._feeds = [(feed, positions.get(feed.node)) for feed in translation.feeds]
        self._is_plain = not any(layouts) and translation.feeds == [*map(Feed, inputs)]
        self._is_plain &= not any(each.is_complex() for each in tensors)
        targets = {value: target for target, value in segment.updates.items()}
        self._replaced: list[Any] = [positions.get(targets.get(node)) for node in members.outputs]
        self._evaluate = functools.lru_cache(1024)(self._substitute)

        ports = {
            feed.node: port for port, feed in enumerate(translation.feeds) if feed.axis is None
        }
        successors = {
            ports[targets[node]]: port
            for port, node in enumerate(members.outputs)
            if node in targets
            and _lies_as(layouts[positions[targets[node]]], self._results[port].order)
        }
        self.model = compile_graph(
            graph,
            donate=[node.name for node in segment.updates],
            successors=successors,
            **segment.options,
        )
        donors = zip(self.model._donors, self._replaced, strict=True)
        # A donated input could otherwise become some other output.
        if any(donor >= 0 and self._feeds[donor][1] != replaced for donor, replaced in donors):
            self.model = compile_graph(graph, **segment.options)
        warn_if_all_on_host(self.model)

    def run(self, tensors: list[torch.Tensor], symbols: list[Any]) -> list[torch.Tensor]:
        values = tuple(symbols)
        stored = tensors if self._is_plain else self._gather(tensors, values)
        shapes = [
            [int(self._evaluate(sympy.sympify(size), values)) for size in each.sizes]
            if each.is_open
            else each.sizes
            for each in self._results
        ]
        results = self._run_stored(stored, shapes)
        return [
            tensors[replaced] if result is None else result
            for result, replaced in zip(results, self._replaced, strict=True)
        ]

    def _run_stored(
        self, stored: list[torch.Tensor], shapes: list[list[int]]
    ) -> list[torch.Tensor | None]:
        """A result that overwrites its donor is None."""
        if self._device.type != "cpu":
            assert self.model._gpu
            self.model._gpu.checks = True
            # Sizes and numbers come from the host.
            stored = [
                each if each.is_cuda or not each.numel() else each.to(self._device)
                for each in stored
            ]
            addresses = [
                each.data_ptr() if port in self.model._overwritten else address_of(each)
                for port, each in enumerate(stored)
            ]
            outputs, _ = self.model._gpu.run_in_pytorch(stored, [], addresses)
            return [
                (None if donor >= 0 else each.from_stored(stored[output].clone()))
                if isinstance(output, int)
                else each.from_stored(output)
                for each, output, donor in zip(
                    self._results, outputs, self.model._donors, strict=True
                )
            ]
        results: list[torch.Tensor | None] = []
        destinations = []
        for each, shape, donor in zip(self._results, shapes, self.model._donors, strict=True):
            results.append(result := each.allocate(shape) if donor < 0 else None)
            # This is also how PyTorch learns that a donor's storage is written.
            destinations.append((stored[donor] if result is None else result).data_ptr())
        _native.run_at(
            self.model._compiled,
            list(map(address_of, stored)),
            [each.shape for each in stored],
            destinations,
            list(map(Result.stored_shape, self._results, shapes)),
        )
        return results

    def _substitute(self, expression: Any, values: tuple[Any, ...]) -> Any:
        return expression.xreplace(
            dict(zip(self._symbols, map(sympy.sympify, values), strict=True))
        )

    def _gather(
        self, tensors: Sequence[torch.Tensor], symbols: tuple[Any, ...]
    ) -> list[torch.Tensor]:
        """The model's inputs: contiguous views of the tensors' memory, sizes and numbers."""
        stored = []
        for feed, position in self._feeds:
            if position is None:
                value = self._evaluate(feed.expression, symbols)
                stored.append(
                    torch.empty(0, int(value), dtype=torch.int64, device="cpu")
                    if feed.dtype is None
                    else torch.from_numpy(np.array(value, feed.dtype))
                )
                continue
            tensor, layout = tensors[position], self._layouts[position]
            if feed.axis is not None:
                stored.append(
                    torch.empty(0, tensor.stride(feed.axis), dtype=torch.int64, device="cpu")
                )
            elif layout is None:
                stored.append(tensor)
            else:
                stored.append(
                    tensor.permute(layout.order)
                    if layout.order
                    else tensor.as_strided(stored_shape(tensor, layout), [1])
                )
        return [torch.view_as_real(each) if each.is_complex() else each for each in stored]
