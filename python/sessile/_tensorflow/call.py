"""A function for one signature of its tensors: its programs, and its gradient."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import record

from sessile._error import Error
from sessile._tensorflow.program import Program, Tensors


def _is_differentiable(tensor: Any) -> bool:
    return bool(tensor.dtype.is_floating or tensor.dtype.is_complex)


class Call:
    def __init__(self, function: Callable[..., Tensors], options: dict[str, Any]) -> None:
        self._function, self._options = function, options
        self.programs: list[Program] = []
        """There are several if XLA needs the values of some operands."""
        self._gradients: dict[tuple[Program, tuple[bool, ...]], Program] = {}

    def __call__(self, operands: Tensors) -> Tensors:
        program = next((each for each in self.programs if each.fits(operands)), None)
        if program is None:
            program = Program(self._function, operands, self._options)
            self.programs.append(program)
        captured = program.read_captured()
        seed = int(tf.random.uniform([], maxval=2**62, dtype=tf.int64)) if program.draws else None
        inputs = [*operands, *captured]
        wanted = tuple(
            _is_differentiable(each) and record.should_record_backprop([each]) for each in inputs
        )
        if not any(wanted):
            return program.run(operands, captured, seed)
        return self._run_recorded(program, inputs, len(operands), wanted, seed)

    def _run_recorded(
        self,
        program: Program,
        inputs: Tensors,
        count: int,
        wanted: tuple[bool, ...],
        seed: int | None,
    ) -> Tensors:
        """The gradient computes the results again, from the values that variables had before."""
        operands = inputs[:count]
        values = dict(zip(map(id, program.trace.captured), inputs[count:], strict=True))

        def run_joint(cotangents: Tensors, updates: bool) -> Tensors:
            given = [*operands, *cotangents]
            joint = self._gradients.get((program, wanted))
            if joint is None or not joint.fits(given):
                joint = self._gradients[program, wanted] = Program(
                    self._joint(program, count, wanted), given, self._options
                )
            captured = [
                values[id(each)] if id(each) in values else tf.convert_to_tensor(each)
                for each in joint.trace.captured
            ]
            return joint.run(given, captured, seed, updates)

        def backward(*cotangents: Any) -> list[tf.Tensor | None]:
            if record.could_possibly_record() and record.should_record_backprop(list(inputs)):
                raise Error("a second derivative needs its inner GradientTape inside the function")
            given = [
                tf.zeros_like(result)
                if each is None
                else tf.cast(tf.convert_to_tensor(each), result.dtype)
                for each, result in zip(cotangents, results, strict=True)
            ]
            gradients = iter(run_joint(given, False)[len(results) :])
            return [next(gradients) if is_wanted else None for is_wanted in wanted]

        if program.draws:
            # Only the same program draws the same numbers.
            zeros = [tf.zeros(each.shape, each.dtype) for each in program.trace.results]
            results = run_joint(zeros, True)[: len(zeros)]
        else:
            results = program.run(operands, inputs[count:], seed)
        record.record_operation_backprop_only("Sessile", list(results), list(inputs), backward)
        return results

    def _joint(
        self, program: Program, count: int, wanted: tuple[bool, ...]
    ) -> Callable[..., Tensors]:
        """From the operands and a cotangent for each result, the results and the gradients."""

        def joint(*given: tf.Tensor) -> Tensors:
            inputs = [*given[:count], *program.trace.captured]
            sources = [each for each, is_wanted in zip(inputs, wanted, strict=True) if is_wanted]
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(sources)
                results = self._function(*given[:count])
            pairs = [
                pair
                for pair in zip(results, given[count:], strict=True)
                if _is_differentiable(pair[0])
            ]
            gradients = tape.gradient(
                [each for each, _ in pairs], sources, [each for _, each in pairs], "zero"
            )
            return [*results, *map(tf.convert_to_tensor, gradients)]

        return joint
