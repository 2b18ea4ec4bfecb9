"""`jax.debug.print` and `jax.debug.callback`, as messages that a run sends to the host."""

import functools
import math
import secrets
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

KEY_BYTES = 16

_receivers: weakref.WeakValueDictionary[bytes, Callable[[bytes], None]]
_receivers = weakref.WeakValueDictionary()


def deliver(message: bytes) -> None:
    if receiver := _receivers.get(message[:KEY_BYTES]):
        receiver(message)


def _receive(callback: Callable[..., Any], types: Sequence[Any], message: bytes) -> None:
    arrays, offset = [], KEY_BYTES
    for each in types:
        count = math.prod(each.shape)
        arrays.append(np.frombuffer(message, each.dtype, count, offset).reshape(each.shape).copy())
        offset += arrays[-1].nbytes
    callback(*arrays)


def _lower_callback(context: Any, *operands: Any, callback: Any, **others: Any) -> list[Any]:
    from jax._src.interpreters import mlir
    from jaxlib.mlir import ir
    from jaxlib.mlir.dialects import stablehlo

    key = secrets.token_bytes(KEY_BYTES)
    _receivers[key] = receiver = functools.partial(_receive, callback, context.avals_in)
    context.module_context.add_keepalive(receiver)
    stablehlo.CustomCallOp(
        [],
        [mlir.ir_constant(np.frombuffer(key, np.uint8)), *operands],
        call_target_name=ir.StringAttr.get("sessile.message"),
        has_side_effect=ir.BoolAttr.get(True),
    )
    # Messages keep their order anyway.
    context.set_tokens_out(context.tokens_in)
    return []


def _lower_print(context: Any, *operands: Any, **given: Any) -> list[Any]:
    from jax._src import debugging

    printer = functools.partial(
        debugging._format_print_callback,
        given["fmt"],
        dict(given["np_printoptions"]),
        given["has_placeholders"],
        given["logging_record"],
    )
    callback = debugging._make_flat_callback(given["in_tree"], printer, given["static_args"])
    return _lower_callback(context, *operands, callback=callback)


def register_lowerings() -> None:
    from jax._src import debugging
    from jax._src.interpreters import mlir

    mlir.register_lowering(debugging.debug_callback_p, _lower_callback, platform="sessile")
    mlir.register_lowering(debugging.debug_print_p, _lower_print, platform="sessile")
