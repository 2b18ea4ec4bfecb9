"""Cuts an FX graph into segments for Sessile, and what PyTorch runs between them.

Even stages are PyTorch's and odd ones are Sessile's. Views belong to no stage: each side derives
them again from their root, so only whole tensors cross, and results alias as in eager mode.
"""

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

import sympy
import torch
from torch.fx import Graph, GraphModule, Node
from torch.utils._pytree import tree_leaves

from sessile._dynamo.layout import fills_its_storage
from sessile._dynamo.segment import Members, Segment
from sessile._dynamo.translation import SYMBOLIC, Translation, example_of, is_view, name_of, root_of
from sessile._error import Error

aten = torch.ops.aten


def _tensors_of(node: Node) -> list[torch.Tensor]:
    return [each for each in tree_leaves(example_of(node)) if isinstance(each, torch.Tensor)]


def _tensor_inputs(node: Node) -> list[Node]:
    inputs = [each for each in node.all_input_nodes if _tensors_of(each)]
    return [*inputs, root_of(node)] if node.target is aten.as_strided.default else inputs


def _moves_nothing(node: Node) -> bool:
    return is_view(node) or name_of(node.target) in ("empty.memory_format", "empty_strided.default")


def _fills_a_blank_with_draws(node: Node) -> bool:
    return node.target is aten.bernoulli.p and "empty" in name_of(node.args[0].target)


def _draw_in_place(blank: torch.Tensor, *arguments: Any, **options: Any) -> torch.Tensor:
    """Tracing turns `bernoulli_` into an operator that draws in another order for other strides."""
    return torch.empty_like(blank).bernoulli_(*arguments, **options).contiguous()


class Partition:
    def __init__(self, module: GraphModule, cuts: Collection[Node] = ()) -> None:
        """Each of `cuts` starts a new segment."""
        self.module = module
        self.refusals: dict[str, str] = {}
        """Why each operator that computes in PyTorch does so."""
        for node in module.graph.find_nodes(
            op="call_function", target=aten._assert_tensor_metadata.default
        ):
            module.graph.erase_node(node)
        for node in module.graph.find_nodes(op="call_function", target=operator.getitem):
            if not node.users:
                module.graph.erase_node(node)
        self._nodes = list(module.graph.nodes)
        devices = {tensor.device for node in self._nodes for tensor in _tensors_of(node)}
        self._device = min(
            (each for each in devices if each.type == "cuda"), key=str, default=torch.device("cpu")
        )
        self._symbols: dict[Node, set[sympy.Symbol]] = {}
        """For each node that Sessile can translate, the symbols that it then reads."""
        self._sources: dict[sympy.Symbol, tuple[Node, int | None]] = {}
        self._stages: dict[Node, int] = {}
        self._readers: dict[Node, set[Node]] = defaultdict(set)
        """Of each tensor that is no view, directly or through views."""
        for node in self._nodes:
            for each in node.all_input_nodes:
                self._readers[root_of(each)].add(node)
        self._try_nodes()
        self._assign_stages(cuts)

    def _try_nodes(self) -> None:
        trial = Translation()
        storages = {
            root_of(node.args[0])
            for node in self._nodes
            if name_of(node.target).startswith("as_strided")
        }
        for node in self._nodes:
            is_part = node.target is operator.getitem
            if (
                node.op != "call_function"
                or not _tensors_of(node)
                or (is_part and node.args[0] not in self._symbols)
            ):
                self._note_sources(node)
                continue
            trial.symbols_read = set()
            try:
                self._check(node, storages)
                trial.add(node)
                if not trial.symbols_read <= self._sources.keys():
                    raise Error("it depends on a size that no input gives")
                self._symbols[node] = trial.symbols_read
            except Error as error:
                trial.values.pop(node, None)
                self._note_sources(node)
                is_meant = node.target in (
                    aten.copy_.default,
                    aten.randint.default,
                ) or _fills_a_blank_with_draws(node)
                if not is_meant and not _moves_nothing(node):
                    self.refusals.setdefault(str(node.target), str(error))

    def _check(self, node: Node, storages: set[Node]) -> None:
        for each in [node, *_tensor_inputs(node)]:
            for tensor in _tensors_of(each):
                if tensor.device != self._device and (
                    tensor.dim() or each is node or not tensor.is_cpu
                ):
                    raise Error(f"it has a tensor on {tensor.device}")
        if node in storages and not fills_its_storage(example_of(node)):
            raise Error("as_strided reads the storage around its result")

    def _note_sources(self, node: Node) -> None:
        example = example_of(node)
        sizes = enumerate(example.shape) if isinstance(example, torch.Tensor) else [(None, example)]
        for axis, size in sizes:
            if isinstance(size, SYMBOLIC) and size.node.expr.is_Symbol:
                self._sources.setdefault(size.node.expr, (node, axis))

    def _is_shared(self, node: Node) -> bool:
        return node in self._symbols and _moves_nothing(node)

    def _has_effect(self, node: Node) -> bool:
        return node not in self._symbols and node.is_impure()

    def _assign_stages(self, cuts: Collection[Node]) -> None:
        ready: dict[Node, int] = {}  # The first stage in which Sessile has the node's value.
        latest_effect = earliest = 0
        for node in self._nodes:
            earliest += 2 * (node in cuts)
            stage = max((self._stages[each] for each in node.all_input_nodes), default=0)
            stage += stage % 2
            if node.target is aten.copy_.default:
                stage = 2 * len(self._nodes)
            elif node.op == "call_function" and self._has_effect(node):
                stage = latest_effect = max(stage, latest_effect)
            self._stages[node] = ready[node] = stage
            if node in self._symbols:
                sources = [self._sources[symbol][0] for symbol in self._symbols[node]]
                ready[node] = (
                    max([earliest, *map(ready.__getitem__, _tensor_inputs(node) + sources)]) | 1
                )
                if not self._is_shared(node):
                    self._stages[node] = ready[node]

    def _find_members(self) -> tuple[set[Node], dict[int, Members]]:
        """The nodes that are needed outside all segments, and those of each segment."""
        outside = {node for node in self._nodes if self._has_effect(node)}
        inside: dict[Node, set[int]] = defaultdict(set)
        segments: dict[int, Members] = defaultdict(lambda: Members([], [], [], {}))
        for node in reversed(self._nodes):
            own = self._stages[node]
            stages = inside[node] if self._is_shared(node) else inside[node] & {own}
            for stage in inside[node] - stages:
                segments[stage].inputs.insert(0, node)
                outside.add(node)
            if node in outside and own % 2:
                stages.add(own)
                segments[own].outputs.insert(0, node)
            elif node in outside:
                outside.update(node.all_input_nodes)
            for stage in stages:
                segments[stage].nodes.append(node)
                for each in _tensor_inputs(node):
                    inside[each].add(stage)
                for symbol in self._symbols[node]:
                    segments[stage].sources[symbol] = self._sources[symbol]
                    outside.add(self._sources[symbol][0])
        for members in segments.values():
            members.nodes.reverse()
        return outside, segments

    def _updates(self, members: Members) -> dict[Node, Node]:
        """The outputs that only replace an input which nothing else reads, by that input."""
        own, inputs, outputs = map(set, (members.nodes, members.inputs, members.outputs))
        updates = {}
        for write in self.module.graph.find_nodes(op="call_function", target=aten.copy_.default):
            target, value = write.args[:2]
            if (
                value in outputs
                and target in inputs
                and (self._readers[target] | self._readers[value]) - {write} <= own
            ):
                updates[target] = value
        return updates

    def build(
        self, weights: set[Node], options: dict[str, Any], recycles: bool
    ) -> Callable[[list[Any]], Any]:
        """The function empties its list, so that each argument can go after its last use."""
        outside, segments = self._find_members()
        graph = Graph()
        arguments = graph.placeholder("arguments")
        copies = {
            node: graph.call_function(operator.getitem, (arguments, position))
            for position, node in enumerate(self.module.graph.find_nodes(op="placeholder"))
        }
        graph.call_method("clear", (arguments,))
        by_stage = defaultdict(list)
        for node in self._nodes[:-1]:
            if node in outside and node not in copies and self._stages[node] % 2 == 0:
                by_stage[self._stages[node]].append(node)
        for stage in sorted({*by_stage, *segments}):
            for node in by_stage[stage]:
                copies[node] = graph.node_copy(node, copies.__getitem__)
                if _fills_a_blank_with_draws(node):
                    copies[node].target = _draw_in_place
            if stage not in segments:
                continue
            members = segments[stage]
            segment = Segment(
                members, weights, self._updates(members), self._device, options, recycles
            )
            symbols = [
                copies[node] if axis is None else graph.call_method("size", (copies[node], axis))
                for node, axis in members.sources.values()
            ]
            tensors = [
                [copies[node] for node in nodes] for nodes in (segment.variables, segment.weights)
            ]
            results = graph.call_function(segment.run, (*tensors, symbols), name="sessile")
            for position, node in enumerate(members.outputs):
                copies[node] = graph.call_function(operator.getitem, (results, position))
        graph.node_copy(self._nodes[-1], copies.__getitem__)
        run = functools.partial(GraphModule(self.module, graph).forward)
        run._boxed_call = True  # type: ignore[attr-defined]
        return run
