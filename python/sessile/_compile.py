"""Compiling with what tuning has found."""

import math
import numbers
import os
from collections.abc import Callable, Iterable
from typing import Any

from sessile import _native
from sessile._error import Error
from sessile._files import records_path
from sessile._model import Model, Observer, Target, compile_graph, other_variants
from sessile._recipe import Recipe
from sessile._saving import Original
from sessile._signature import Array, Signature
from sessile._source import ModelSource, Shapes, Source, read_model
from sessile._taidl.description import Accelerator

DEFAULT_SECONDS = 60.0


def compile(
    source: Source,
    target: Target = "cpu",
    threads: int | None = None,
    shapes: Shapes | None = None,
    donate: Iterable[str] = (),
    tune: bool | float = False,
    virtual_tensors: bool = True,
    fuse_contractions: bool = True,
    *,
    tf32: bool = False,
    bf16: bool = False,
) -> Model:
    """Compile a model to native code.

    Args:
        source: The path of an .onnx, .mlir or .hlo file, an `onnx.ModelProto` or its bytes, or
            the text of a program in StableHLO or HLO.
        target: The device to run on: "cpu", "cuda", "opencl", "opencl:N" to choose one, or a
            `sessile.isa.Accelerator`, which is simulated.
        threads: How many threads a run uses. By default, the cores that this process may use.
        shapes: Shapes by input name, to fix dimensions that the model leaves open.
        donate: Names of inputs whose memory a run may overwrite and return as an output.
        tune: Search schedules by measurement, for a minute or for so many seconds, unless that
            has been done before. The result is remembered.
        virtual_tensors: If false, each data-movement operator of the source is a real copy.
        fuse_contractions: If false, no kernel holds more than one contraction.
        tf32: If true, Tensor Cores may round the operands of float32 products to TF32.
        bf16: If true, a CPU may round the weights of float32 products to bfloat16.

    Raises:
        Error: The file, the model or an option is at fault, or the device is missing.
    """
    graph, origin = read_model(source, shapes)
    signature = Signature(graph)
    options = {
        "target": target,
        "threads": threads,
        "donate": [signature.inputs[position].name for position in signature.positions(donate)],
        "tune": tune,
        "virtual_tensors": virtual_tensors,
        "fuse_contractions": fuse_contractions,
        "tf32": tf32,
        "bf16": bf16,
    }
    return compile_model(origin, graph, options)


def compile_model(
    source: ModelSource,
    graph: _native.Graph,
    options: dict[str, Any],
    observer: Observer | None = None,
) -> Model:
    """A model as users get it, which can be saved."""
    model = compile_recipe(Recipe(source), graph, options, observer=observer)
    # The graph of a file keeps it mapped, which takes no memory and outlasts its deletion.
    kept = graph if source.path else None

    def graph_again() -> _native.Graph:
        if kept is None:
            return source.read([])[0]
        source.check_unchanged(may_be_gone=True)
        return kept

    model._encode(source.encodings)
    model._source = source
    model._defaults = frozenset(source.defaults)
    model._contents = Original(graph_again, model._choices, source.encodings)
    return model


def tuning_seconds(tune: object) -> float:
    if tune is True:
        return DEFAULT_SECONDS
    if not isinstance(tune, numbers.Real) or not 0 <= float(tune) < math.inf:
        raise Error(f"tune must be True, False or a number of seconds, but is {tune!r}")
    return float(tune)


def compile_recipe(
    recipe: Recipe,
    graph: _native.Graph,
    options: dict[str, Any],
    examples: Callable[[Signature], list[Array] | None] = lambda signature: None,
    observer: Observer | None = None,
) -> Model:
    """`options` are those of `compile`, and `examples` may give inputs to tune on."""
    choices = dict(options)
    seconds = tuning_seconds(choices.pop("tune", False))
    is_simulated = isinstance(choices.get("target"), Accelerator)
    if seconds and is_simulated:
        raise Error("tune measures time, but an accelerator's code is chosen by its stated costs")
    if seconds or (
        os.path.exists(records_path()) and not is_simulated and "schedules" not in choices
    ):
        # Imported here, so that programs that never tune do not hold it in memory.
        from sessile._tune import tuner

        signature = Signature(graph)
        job = tuner.make_job(recipe, signature, choices, examples(signature) if seconds else None)
        model = tuner.compile_tuned(job, graph, seconds, observer)
    else:
        model = compile_graph(graph, observer, **choices)
    model._origin = recipe, options
    if isinstance(recipe.source, ModelSource):
        model._others = other_variants(recipe.source, model._choices, recipe.build_variant)
    return model
