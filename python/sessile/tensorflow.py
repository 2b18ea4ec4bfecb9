"""TensorFlow functions, compiled by Sessile."""

import functools
import types
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import tensorflow as tf

from sessile._error import Error
from sessile._model import Target, check_target, check_threads
from sessile._tensorflow.call import Call
from sessile._tensorflow.program import Tensors, is_tracing

__all__ = ["function"]


def function(
    f: Callable[..., Any] | None = None,
    target: Target = "cpu",
    threads: int | None = None,
    *,
    tf32: bool = False,
    bf16: bool = False,
) -> Any:
    """As `tf.function(f, jit_compile=True)`, and also a decorator.

    The other arguments are those of `sessile.compile`.
    """
    check_target(target)
    check_threads(threads)
    options: dict[str, Any] = {"target": target, "threads": threads, "tf32": tf32, "bf16": bf16}
    if f is None:
        return functools.partial(function, **options)
    if not callable(f):
        raise Error(f"expected a function, found {type(f).__name__}")
    return _Function(f, options)


def _is_operand(leaf: Any) -> bool:
    return isinstance(leaf, tf.Tensor | np.ndarray | np.generic)


def _key_of(leaf: Any) -> object:
    """What a trace depends on."""
    if isinstance(leaf, tf.Tensor):
        return leaf.dtype, tuple(leaf.shape)
    is_plain = leaf is None or isinstance(leaf, int | float | complex | str | bytes)
    return (type(leaf), repr(leaf)) if is_plain else id(leaf)


class _Signature:
    """The function as one of flat tensors. It keeps the other arguments, and so their ids."""

    def __init__(
        self, f: Callable[..., Any], nest: Any, leaves: list[Any], options: dict[str, Any]
    ) -> None:
        self._f, self._nest = f, nest
        self._leaves = [_Signature if _is_operand(each) else each for each in leaves]
        self._results: Any = None
        self.call = Call(self._flat, options)

    def _flat(self, *operands: tf.Tensor) -> Tensors:
        rest = iter(operands)
        leaves = [next(rest) if each is _Signature else each for each in self._leaves]
        arguments, named = tf.nest.pack_sequence_as(self._nest, leaves)
        results = self._f(*arguments, **named)
        # An operation, such as an optimiser's step, gives None.
        self._results = tf.nest.map_structure(
            lambda each: not isinstance(each, tf.Operation | None), results
        )
        are_tensors = zip(tf.nest.flatten(results), tf.nest.flatten(self._results), strict=True)
        return [tf.convert_to_tensor(each) for each, is_tensor in are_tensors if is_tensor]

    def __call__(self, operands: Tensors) -> Any:
        results = iter(self.call(operands))
        return tf.nest.map_structure(
            lambda is_tensor: next(results) if is_tensor else None, self._results
        )


class _Function:
    def __init__(self, f: Callable[..., Any], options: dict[str, Any]) -> None:
        f = getattr(f, "python_function", f)
        functools.update_wrapper(self, f, updated=())
        self._options = options
        self._signatures: dict[Hashable, _Signature] = {}

        def call(*arguments: Any, **named: Any) -> Any:
            return f(*arguments, **named)

        # AutoGraph converts what this calls, whatever kind of callable that is.
        self._f = tf.autograph.to_graph(call)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        if is_tracing.get():
            return self._f(*arguments, **named)
        if not tf.executing_eagerly():
            raise Error("it cannot be called in a tf.function: give the outer function to Sessile")
        given = tf.nest.flatten((arguments, named))
        leaves = [tf.convert_to_tensor(each) if _is_operand(each) else each for each in given]
        nest = tf.nest.pack_sequence_as((arguments, named), [None] * len(leaves))
        key = repr(nest), *map(_key_of, leaves)
        if key not in self._signatures:
            self._signatures[key] = _Signature(self._f, nest, leaves, self._options)
        return self._signatures[key]([each for each in leaves if _is_operand(each)])
