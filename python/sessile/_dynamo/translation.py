"""Hands the nodes of an FX graph to the importer, with PyTorch's symbols as Sessile's sizes."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import sympy
import torch
from torch.fx import Node, map_arg
from torch.utils._pytree import tree_leaves
from torch.utils._sympy import functions

from sessile import _native
from sessile._dynamo.layout import (
    Layout,
    address_of,
    dtype_of,
    fills_its_storage,
    stored_shape,
    traced_order,
)
from sessile._error import Error

SUPPORTED = frozenset(_native.supported_aten_operators())
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
LARGEST_SIZE = 2**40
WINDOW_PARAMETERS = ("dilation", "groups", "kernel_size", "output_padding", "padding", "stride")
GPU_ATTENTION = tuple(
    f"_scaled_dot_product_{kind}_attention.default" for kind in ("cudnn", "efficient", "flash")
)

FOLDS: dict[type, Callable[[_native.Size, _native.Size], _native.Size]] = {
    sympy.Add: operator.add,
    sympy.Mul: operator.mul,
    sympy.Max: _native.Size.maximum,
    sympy.Min: _native.Size.minimum,
    functions.Max: _native.Size.maximum,
    functions.Min: _native.Size.minimum,
}
DIVISIONS = {
    functions.FloorDiv: operator.floordiv,
    functions.CleanDiv: operator.floordiv,
    functions.Mod: operator.mod,
    functions.PythonMod: operator.mod,
}


class Feed(NamedTuple):
    """Where one input of a compiled graph comes from."""

    node: Node | None = None
    """A tensor, or with `axis` one of its strides."""
    axis: int | None = None
    expression: Any = None
    """Or an expression of PyTorch's symbols."""
    dtype: np.dtype[Any] | None = None
    """Its type, if it is passed as a scalar and not as a size."""


def name_of(target: Any) -> str:
    schema = getattr(target, "_schema", None)
    if schema is None:
        return str(getattr(target, "__name__", target))
    return f"{schema.name.removeprefix('aten::')}.{schema.overload_name or 'default'}"


def example_of(node: Node) -> Any:
    if "val" not in node.meta and node.op == "get_attr":
        return operator.attrgetter(node.target)(node.graph.owning_module)
    return node.meta.get("val")


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.args[0])
    is_alias = node.target is torch.ops.aten._unsafe_view.default or getattr(
        node.target, "is_view", False
    )
    # A number has a conjugate too.
    return is_alias and isinstance(node.args[0], Node)


def root_of(node: Node) -> Node:
    while is_view(node):
        node = node.args[0]
    return node


def _has_complex(values: Any) -> bool:
    return any(
        each.is_complex() if isinstance(each, torch.Tensor) else isinstance(each, complex)
        for each in tree_leaves(values)
    )


class Translation:
    def __init__(self) -> None:
        self.importer = _native.AtenImporter()
        self.values: dict[Node, Any] = {}
        self.feeds: list[Feed] = []
        self.symbols_read: set[sympy.Symbol] = set()
        self._sizes: dict[Any, _native.Size] = {}

    def add_input(
        self, node: Node, layout: Layout | None = None, constant: torch.Tensor | None = None
    ) -> None:
        example = example_of(node)
        dtype, shape = self._type_of(example)
        order = layout.order if layout else range(len(shape))
        strides: list[Any] = [
            self._new_size(Feed(node, axis), 0, LARGEST_SIZE) if stride is None else stride
            for axis, stride in enumerate(layout.strides if layout else ())
        ]
        parts = [2] if example.is_complex() else []
        if constant is not None:
            memory = self.importer.constant(
                dtype, [*stored_shape(constant, layout), *parts], address_of(constant)
            )
        else:
            stored = (
                [shape[axis] for axis in order] if order is not None else [_span(shape, strides)]
            )
            memory = self.importer.input(node.name, dtype, [*stored, *parts])
            self.feeds.append(Feed(node))
        if parts:
            shape = [*shape, _native.Size(2)]
            strides = [*(_native.Size(2) * each for each in strides), 1]
        if order is None:
            value = memory.strided(shape, strides, 0)
        else:
            value = memory.untransposed([*order, *range(len(order), len(shape))])
        self.values[node] = _native.Complex.of_pairs(value) if parts else value

    def add_output(self, node: Node, order: Sequence[int]) -> None:
        if example_of(node).is_complex():
            self.importer.output(self.values[node].pairs(), [*order, len(order)])
        else:
            self.importer.output(self.values[node], order)

    def add(self, node: Node) -> None:
        if node.target is operator.getitem:
            self.values[node] = self.values[node.args[0]][node.args[1]]
            return
        name, example = name_of(node.target), example_of(node)
        if name not in SUPPORTED:
            raise Error("it has no translation")
        has_several = isinstance(example, (tuple, list))
        if name in GPU_ATTENTION:
            # The other results are for the backward pass, in layouts of PyTorch's own kernels.
            if any(user.args[1] != 0 for user in node.users):
                raise Error("its gradient needs the results of PyTorch's own kernel")
            example = example[:1]
        results = [
            None if each is None else self._type_of(each)
            for each in (example if has_several else [example])
        ]
        given = self._storage_arguments(node) if name.startswith("as_strided") else {}
        arguments = []
        for position, parameter in enumerate(node.target._schema.arguments):
            value = (
                node.args[position]
                if position < len(node.args)
                else node.kwargs.get(parameter.name, parameter.default_value)
            )
            if parameter.name in WINDOW_PARAMETERS and ("conv" in name or "pool" in name):
                value = map_arg(value, lambda each: int(example_of(each)))  # This adds a guard.
            is_size = "int" in str(parameter.type).lower()
            converted = given.get(parameter.name) or self._argument(value, is_size)
            is_default = not isinstance(value, Node) and value == parameter.default_value
            arguments.append((parameter.name, converted, is_default))
        gives_complex = _has_complex(example)
        operands = map_arg((node.args, node.kwargs), example_of)
        values = self.importer.apply(
            name,
            f'{node.target} "{node.name}"',
            arguments,
            results,
            gives_complex if gives_complex or _has_complex(operands) else None,
        )
        self.values[node] = values if has_several else values[0]

    def _storage_arguments(self, node: Node) -> dict[str, Any]:
        """as_strided means the storage behind any views, which is known for a computed tensor."""
        root = root_of(node.args[0])
        example = example_of(root)
        order = traced_order(example)
        if example.is_complex():
            raise Error("it is not supported with complex numbers")
        if root.op != "call_function" or not fills_its_storage(example) or order is None:
            raise Error("it reads the storage around a tensor")
        if not is_view(node):
            if root is not node.args[0] or order != tuple(sorted(order)):
                raise Error("it writes to a tensor that is not contiguous")
            return {}
        if example.dtype != example_of(node).dtype:
            raise Error("it reads the storage as another type")
        offset = self._size(example_of(node).storage_offset())
        return {"self": self._argument(root, False).transposed(order), "storage_offset": offset}

    def _type_of(self, example: Any) -> tuple[np.dtype[Any], list[_native.Size]]:
        if (
            not isinstance(example, torch.Tensor)
            or example.layout != torch.strided
            or example.is_neg()
        ):
            raise Error("only plain dense tensors are supported")
        return dtype_of(example.dtype), [self._size(size) for size in example.shape]

    def _argument(self, value: Any, is_size: bool) -> Any:
        if isinstance(value, (list, tuple)):
            return [self._argument(each, is_size) for each in value]
        if isinstance(value, (torch.dtype, torch.device, torch.layout, torch.memory_format)):
            return str(value)
        if not isinstance(value, Node):
            return value
        example = example_of(value)
        if isinstance(example, SYMBOLIC):
            return self._size(example) if is_size else self._number(example)
        if isinstance(example, (int, float)):
            return example
        if value not in self.values:
            self.add_input(value)
        self._type_of(example)  # This notes the symbols in its shape.
        return self.values[value]

    def _number(self, number: Any) -> Any:
        expression = number.node.expr
        kind = number.node.pytype
        if not expression.free_symbols:
            return kind(expression)
        self.symbols_read |= expression.free_symbols
        self.feeds.append(Feed(expression=expression, dtype=np.dtype(kind)))
        return _native.Number(self.importer.input(f"number{len(self.feeds)}", np.dtype(kind), []))

    def _size(self, size: Any) -> _native.Size:
        if isinstance(size, int):
            return _native.Size(size)
        self.symbols_read |= size.node.expr.free_symbols
        return self._convert(size.node.expr, size.node.shape_env)

    def _convert(self, expression: Any, environment: Any) -> _native.Size:
        if expression not in self._sizes:
            self._sizes[expression] = self._convert_new(expression, environment)
        return self._sizes[expression]

    def _convert_new(self, expression: Any, environment: Any) -> _native.Size:
        if expression.is_Integer:
            return _native.Size(int(expression))
        kind = type(expression)
        if all(each.is_integer for each in expression.args):
            parts = [self._convert(each, environment) for each in expression.args]
            if kind in FOLDS:
                return functools.reduce(FOLDS[kind], parts)
            if kind is sympy.Pow and expression.exp.is_Integer and expression.exp > 0:
                return functools.reduce(operator.mul, [parts[0]] * int(expression.exp))
            if kind in DIVISIONS and parts[1].is_positive():
                quotient: _native.Size = DIVISIONS[kind](*parts)
                return quotient
        # A symbol, or a term that each call evaluates.
        bounds = environment.bound_sympy(expression)
        lower, upper = (
            int(max(-LARGEST_SIZE, min(each, LARGEST_SIZE)))
            for each in (bounds.lower, bounds.upper)
        )
        if lower >= 0:
            return self._new_size(Feed(expression=expression), lower, upper)
        # A size cannot be negative, so this is the difference of two.
        above = self._new_size(Feed(expression=sympy.Max(expression, 0)), 0, max(upper, 0))
        below = self._new_size(Feed(expression=sympy.Max(-expression, 0)), 0, -lower)
        return above + below * _native.Size(-1)

    def _new_size(self, feed: Feed, lower: int, upper: int) -> _native.Size:
        self.feeds.append(feed)
        return self.importer.size(
            f"stride{len(self.feeds)}" if feed.node else str(feed.expression), lower, upper
        )


def _span(shape: list[_native.Size], strides: list[Any]) -> _native.Size:
    span = _native.Size(1)
    for size, stride in zip(shape, strides, strict=True):
        span += (size + _native.Size(-1)) * stride
    return span
