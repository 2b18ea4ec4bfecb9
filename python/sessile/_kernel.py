"""Kernels in index notation, and gradients."""

import numbers
import operator
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from sessile import _native
from sessile._arguments import (
    Declared,
    as_array,
    copy_constants,
    describe_arguments,
    key_of,
    with_scalars,
)
from sessile._compile import compile_recipe, tuning_seconds
from sessile._error import Error
from sessile._locks import make_lock
from sessile._model import Model, Target, check_target, check_threads, warn_if_all_on_host
from sessile._recipe import Gradient, NotationSource, Recipe
from sessile._signature import Array, Signature, quoted
from sessile._source import ModelSource

TYPE_AND_SHAPE = operator.attrgetter("dtype", "shape")
KNOBS = (
    *("copies", "fused", "winograd", "winograd_fused", "tile_rows", "tile_vectors", "task_rows"),
    *("task_panels", "block_depth", "packed", "packed_in_task", "task_elements", "shared_rows"),
    *("tiling", "parts"),
)
MOST_VARIANTS = 256
"""A kernel forgets the oldest of its compiled shapes beyond these. The cache on disk keeps them."""


class Kernel:
    """A function of arrays, made by `sessile.kernel` or `sessile.grad`.

    It is compiled for each new set of shapes and types. Several threads may call it at once.
    """

    __module__ = "sessile"

    def __init__(
        self, recipe: Recipe, options: dict[str, Any], inputs: list[str], outputs: list[str]
    ) -> None:
        self._recipe, self._options, self._inputs, self._outputs = recipe, options, inputs, outputs
        self._declared: list[Declared] = []
        if isinstance(recipe.source, NotationSource):
            self._declared = [
                Declared(*each) for each in _native.Notation(recipe.source.text).inputs()
            ]
        self._sizes = {each.name for each in self._declared if each.is_size}.intersection(inputs)
        self._variants: dict[object, tuple[Model, bool]] = {}
        self._direct: dict[object, Model] = {}
        self._gradients: dict[tuple[str, ...], Kernel] = {}
        self._latest: Model | None = None
        self._compiling = make_lock()

    @property
    def input_names(self) -> list[str]:
        """The names of the arguments, in order."""
        return list(self._inputs)

    @property
    def output_names(self) -> list[str]:
        """The names of the results, in order."""
        return list(self._outputs)

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        """One array, or a tuple for several outputs. PyTorch tensors give PyTorch tensors."""
        if named:
            arguments = self._in_order(arguments, named)
        try:
            # Small kernels run in microseconds, so contiguous arrays of known shapes go straight
            # to the runtime. Whatever it refuses takes the careful way.
            model = self._latest = self._direct[tuple(map(TYPE_AND_SHAPE, arguments))]
            outputs: Sequence[Any] = model._compiled.run([*arguments])
        except (LookupError, AttributeError, TypeError, ValueError, BufferError, Error):
            outputs = ()
        outputs = outputs or self._call_carefully(self._in_order(arguments, {}))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def report(self) -> dict[str, Any]:
        """As `Model.report`, for the shapes of the latest call."""
        if self._latest is None:
            raise Error("the kernel has no report before its first call, which gives it shapes")
        return self._latest.report()

    def __reduce__(self) -> tuple[Any, ...]:
        return Kernel, (self._recipe, self._options, self._inputs, self._outputs)

    def _in_order(self, arguments: Sequence[Any], named: dict[str, Any]) -> tuple[Any, ...]:
        rest = self._inputs[len(arguments) :]
        if len(arguments) > len(self._inputs) or set(named) != set(rest):
            by_name = f" by position and {quoted(named)} by name" if named else ""
            raise Error(
                f"the kernel takes {len(self._inputs)} arguments ({quoted(self._inputs)}), "
                f"but got {len(arguments)}{by_name}"
            )
        return (*arguments, *(named[name] for name in rest))

    def _call_carefully(self, arguments: Sequence[Any]) -> Sequence[Any]:
        torch = sys.modules.get("torch")
        if torch is None or not any(map(torch.is_tensor, arguments)):
            return self._run(arguments)
        from sessile._torch import call_on_tensors

        return call_on_tensors(self, arguments)

    def _gradient(self, names: tuple[str, ...]) -> "Kernel":
        if names not in self._gradients:
            self._gradients[names] = grad(self, names)
        return self._gradients[names]

    def _run(
        self, arguments: Sequence[Any], place: Callable[[Array], Any] = np.asarray
    ) -> list[Any]:
        """`place` puts a Python number where the other arguments are."""
        key: object
        is_usual = not self._sizes and all(type(each) is np.ndarray for each in arguments)
        if is_usual:
            key = tuple(map(TYPE_AND_SHAPE, arguments))
        else:
            arguments = [as_array(*pair) for pair in zip(arguments, self._inputs, strict=True)]
            key = tuple(
                key_of(value, name, name in self._sizes)
                for value, name in zip(arguments, self._inputs, strict=True)
            )
        model, assumes_finite = self._variants.get(key) or self._compile(key, arguments, True)
        values = arguments if is_usual else with_scalars(arguments, model._signature.inputs, place)
        self._latest = model
        if is_usual:
            if len(self._direct) >= MOST_VARIANTS:
                self._direct.clear()
            self._direct[key] = model
        if model._gpu:
            model._gpu.checks = True
        try:
            return model.run(values)
        except Error:
            if not assumes_finite:
                raise
        self._latest = model = self._compile((key, "without padding"), arguments, False)[0]
        return model.run(values)

    def _compile(self, key: object, arguments: Sequence[Any], may_pad: bool) -> tuple[Model, bool]:
        recipe, source = self._recipe, self._recipe.source
        with self._compiling:
            # One compiled ONNX model serves all shapes.
            key = key if isinstance(source, NotationSource) else None
            if key in self._variants:
                return self._variants[key]
            if isinstance(source, NotationSource):
                values = {**dict(zip(self._inputs, arguments, strict=True)), **source.constants}
                described = describe_arguments(self._declared, values)
                recipe = recipe._replace(
                    source=source._replace(arguments=described, may_pad=may_pad)
                )
            graph, assumes_finite = recipe.build()

            def examples(signature: Signature) -> list[Array] | None:
                values = with_scalars(arguments, signature.inputs, np.asarray) if arguments else []
                is_on_host = values and all(isinstance(value, np.ndarray) for value in values)
                return signature.arrange(values) if is_on_host else None

            options = self._options if may_pad else {**self._options, "tune": False}
            variant = compile_recipe(recipe, graph, options, examples), assumes_finite
            warn_if_all_on_host(variant[0])
            if isinstance(source, ModelSource):
                variant[0]._encode(source.encodings)
            if len(self._variants) == MOST_VARIANTS:
                del self._variants[next(iter(self._variants))]
            self._variants[key] = variant
            return variant


def kernel(
    text: str,
    target: Target = "cpu",
    threads: int | None = None,
    *,
    constants: Mapping[str, Any] | None = None,
    schedule: Mapping[str, int] | None = None,
    tune: bool | float = False,
    virtual_tensors: bool = True,
    fuse_contractions: bool = True,
    tf32: bool = False,
    bf16: bool = False,
) -> Kernel:
    """Make a kernel of a function in Tile or in Tensor Comprehensions.

    Args:
        text: The function.
        constants: Arrays, by name, for inputs that never change. They are copied and prepared
            once, as a model's weights are, and are left out of calls.
        schedule: Values for the knobs of tuning, by name, for each stage that has them.

    The other arguments are those of `compile`.

    Raises:
        Error: The text or an option is at fault. Faults that depend on shapes show in a call.
    """
    if not isinstance(text, str):
        raise Error(f"text must be a string, but is {type(text).__name__}")
    check_target(target)
    check_threads(threads)
    tuning_seconds(tune)
    encoded = text.encode(errors="backslashreplace")
    notation = _native.Notation(encoded)
    names = [name for name, _, _ in notation.inputs()]
    if not isinstance(constants, Mapping | None):
        raise Error(
            f"constants must be a dict of arrays by name, but is {type(constants).__name__}"
        )
    if unknown := [name for name in constants or () if name not in names]:
        raise Error(f"unknown constant {quoted(unknown)}: the kernel's inputs are {quoted(names)}")
    fixed = copy_constants([Declared(*each) for each in notation.inputs()], constants or {})
    options: dict[str, Any] = {
        "target": target,
        "threads": threads,
        "tune": tune,
        "virtual_tensors": virtual_tensors,
        "fuse_contractions": fuse_contractions,
        "tf32": tf32,
        "bf16": bf16,
    }
    if schedule is not None:
        if tune:
            raise Error("give either schedule or tune: tuning chooses the schedule")
        options["schedules"] = {"*": _checked_schedule(schedule)}
    inputs = [name for name in names if name not in fixed]
    return Kernel(Recipe(NotationSource(encoded, fixed)), options, inputs, notation.outputs())


def _checked_schedule(schedule: object) -> dict[str, int]:
    if not isinstance(schedule, Mapping):
        raise Error(f"schedule must be a dict of numbers by knob, but is {type(schedule).__name__}")
    for knob, value in schedule.items():
        if knob not in KNOBS:
            raise Error(f"schedule names the unknown knob {knob!r}: there are {quoted(KNOBS)}")
        if not isinstance(value, numbers.Integral) or not 0 <= int(value) < 2**63:
            raise Error(f"the knob {knob!r} must be a whole number of 0 or more, but is {value!r}")
    return {knob: int(value) for knob, value in schedule.items()}


def grad(function: Kernel | Model, wrt: str | Iterable[str]) -> Kernel:
    """Differentiate a kernel or a compiled model, in reverse mode.

    The result takes the function's inputs and then a cotangent for each of its outputs, and gives
    a gradient for each name in `wrt`. It can be differentiated again.

    Args:
        function: What `kernel`, `compile` or `grad` returned.
        wrt: Names of inputs, of a kernel's constants or of a model's weights.

    Raises:
        Error: A name is unknown, or is not that of a tensor of floats.
    """
    if isinstance(function, Kernel):
        recipe, options = function._recipe, function._options
    elif isinstance(function, Model) and function._origin:
        recipe, options = function._origin[0], {**function._origin[1], "donate": []}
    elif isinstance(function, Model):
        raise Error("a loaded model cannot be differentiated: compile its source instead")
    else:
        raise Error(f"grad takes a kernel or a compiled model, but got {type(function).__name__}")
    names = tuple(wrt) if isinstance(wrt, Iterable) and not isinstance(wrt, str) else (wrt,)
    if not names or not all(isinstance(name, str) for name in names):
        raise Error(f"wrt must be a list of one or more names, but is {wrt!r}")
    inputs = function.input_names
    weights = [name for name in names if name not in inputs]
    source = recipe.source
    if isinstance(source, NotationSource) and (unknown := set(weights) - set(source.constants)):
        known = quoted([*inputs, *source.constants])
        raise Error(f"wrt names the unknown input {quoted(sorted(unknown))}: there are {known}")
    lifted = tuple(dict.fromkeys([*recipe.lifted, *weights]))
    taken = {*inputs, *lifted, *(source.constants if isinstance(source, NotationSource) else ())}
    cotangents = _derived_names(function.output_names, taken)
    step = Gradient(names, _derived_names(names, set()), cotangents)
    recipe = Recipe(source, (*recipe.gradients, step), lifted)
    result = Kernel(recipe, options, [*inputs, *cotangents], list(step.gradients))
    if not isinstance(source, NotationSource):
        result._latest = result._compile(None, (), True)[0]
    return result


def _derived_names(names: Iterable[str], taken: set[str]) -> tuple[str, ...]:
    derived = []
    for name in names:
        candidate = "d" + name
        while candidate in taken:
            candidate += "_"
        taken.add(candidate)
        derived.append(candidate)
    return tuple(derived)
