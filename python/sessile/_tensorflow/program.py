"""One trace of a function of tensors, lowered by TensorFlow to HLO and compiled by Sessile."""

import contextvars
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from sessile import _native
from sessile._compile import compile_recipe
from sessile._error import Error
from sessile._model import warn_if_all_on_host
from sessile._recipe import Recipe
from sessile._source import read_text

Tensors = Sequence[tf.Tensor]

is_tracing = contextvars.ContextVar("is_tracing", default=False)


def _to_array(tensor: tf.Tensor) -> np.ndarray[Any, Any]:
    array = np.asarray(tensor)
    return array[..., None].view(array.real.dtype) if tensor.dtype.is_complex else array


class Trace:
    """The operands at the positions in `fixed` are constants in it."""

    def __init__(
        self, function: Callable[..., Tensors], operands: Tensors, fixed: set[int]
    ) -> None:
        self.fixed = fixed
        constants = {position: operands[position].numpy() for position in fixed}

        def traced(*given: tf.Tensor) -> Tensors:
            rest = iter(given)
            return function(
                *[tf.constant(constants[k]) if k in fixed else next(rest) for k in range(count)]
            )

        count = len(operands)
        free = self.free(operands)
        self._lowered = tf.function(traced, jit_compile=True, autograph=False)
        token = is_tracing.set(True)
        try:
            concrete = self._lowered.get_concrete_function(*free)
            self.text: str = self._lowered.experimental_get_compiler_ir(*free)(stage="hlo")
        except ValueError as error:
            if not str(error).startswith("Failed getting HLO text"):
                raise
            raise Error(f"XLA cannot lower this function: {error}") from None
        finally:
            is_tracing.reset(token)
        variables = {id(each.handle): each for each in concrete.variables}
        self.captured = [variables.get(id(each), each) for each in concrete.captured_inputs]
        """Variables, and tensors from outside."""
        self.results = concrete.outputs
        header = self.text.partition("\n")[0]
        self.updates = {
            int(result or 0): int(operand)
            for result, operand in re.findall(r"\{(\d*)\}: \((\d+), \{\}", header)
        }
        """For each further result, the parameter whose variable gets it."""
        parameters = re.findall(r" parameter\(\d+\)", self.text.partition("\nENTRY ")[2])
        self.is_whole = len(parameters) == len(free) + len(self.captured)
        """XLA leaves out the operands whose values it needs, such as shapes."""

    def free(self, operands: Tensors) -> list[tf.Tensor]:
        return [each for position, each in enumerate(operands) if position not in self.fixed]


def _trace(function: Callable[..., Tensors], operands: Tensors) -> Trace:
    """With as few constants as will do."""
    trace = Trace(function, operands, set())
    if trace.is_whole:
        return trace
    trace = Trace(function, operands, set(range(len(operands))))
    if not trace.is_whole:
        raise Error("a variable decides a shape or an axis: pass its value as an argument")
    floats = {position for position, each in enumerate(operands) if each.dtype.is_floating}
    for loosened in [floats, *({position} for position in range(len(operands)))]:
        if (
            loosened & trace.fixed
            and (looser := Trace(function, operands, trace.fixed - loosened)).is_whole
        ):
            trace = looser
    return trace


class Program:
    def __init__(
        self, function: Callable[..., Tensors], operands: Tensors, options: dict[str, Any]
    ) -> None:
        self.trace = _trace(function, operands)
        self._constants = {position: operands[position].numpy() for position in self.trace.fixed}
        graph, source, entry = read_text(self.trace.text.encode(), is_for_xla=True)
        self.model = compile_recipe(Recipe(source), graph, options)
        warn_if_all_on_host(self.model)
        self._complex = entry.complex_outputs
        self.draws = " rng(" in self.trace.text

    def fits(self, operands: Tensors) -> bool:
        return all(
            np.array_equal(operands[position], value) for position, value in self._constants.items()
        )

    def read_captured(self) -> list[tf.Tensor]:
        """A tape sees these reads."""
        return [tf.convert_to_tensor(each) for each in self.trace.captured]

    def run(
        self, operands: Tensors, captured: Tensors, seed: int | None, updates: bool = True
    ) -> list[tf.Tensor]:
        free = self.trace.free(operands)
        _native.seed_draws(seed)
        try:
            arrays = list(self.model.run([_to_array(each) for each in [*free, *captured]]))
        finally:
            _native.seed_draws(None)
        for position in self._complex:
            arrays[position] = arrays[position].view(np.result_type(arrays[position], 1j))[..., 0]
        results = [tf.convert_to_tensor(each) for each in arrays]
        for result, parameter in self.trace.updates.items() if updates else ():
            self.trace.captured[parameter - len(free)].assign(results[result], read_value=False)
        return results[: len(self.trace.results)]
