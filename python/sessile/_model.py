"""A compiled graph, and the options of the compiler."""

import contextlib
import io
import json
import numbers
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, Protocol

from sessile import _native
from sessile._cuda import GpuRunner, gpu_of, load_packaged_nvrtc
from sessile._error import Error
from sessile._extensions import Extender
from sessile._files import cache_directory, write_file
from sessile._recipe import Recipe
from sessile._signature import Array, Inputs, PublicPort, Signature
from sessile._source import ModelSource
from sessile._taidl.description import Accelerator
from sessile._variants import Route, Variants
from sessile._waiting import showing_progress

MOST_THREADS = 1024

Names = tuple[str, ...]
Observer = Callable[[str, str], None]
Schedules = dict[str, dict[str, int]]
Target = str | Accelerator


class Contents(Protocol):
    def write(self, write: Callable[[bytes], object], is_portable: bool) -> None: ...

    def reader(self) -> Callable[[bytes], "Model"]:
        """The function that makes a model of what `write` wrote."""


class Model:
    """A compiled model, made by `sessile.compile`. Several threads may run it at once."""

    __module__ = "sessile"

    def __init__(self, compiled: _native.Model, signature: Signature, target: str) -> None:
        self._compiled = compiled
        self._signature = signature
        self._gpu = GpuRunner(compiled) if target == "cuda" else None
        self._is_on_gpu = isinstance(target, str) and target.startswith(("cuda", "opencl"))
        self._donors = compiled.donors()
        self._overwritten = [donor for donor in self._donors if donor >= 0]
        extended = [position for position, _, _ in compiled.extensions()]
        self._overwritten += extended
        self._extender = Extender(compiled) if extended else None
        self._origin: tuple[Recipe, dict[str, Any]] | None = None
        """The recipe and the options that it was compiled from."""
        self._choices: dict[str, Any] = {}
        """The arguments of `make_options`, with what tuning chose."""
        self._contents: Contents | None = None
        self._source: ModelSource | None = None
        """Set if the model is that source as it is, and not, say, its gradient."""
        self._defaults: frozenset[str] = frozenset()
        self._variants: dict[tuple[Names, Names, bool], Model] = {}
        self._others: Variants[Model] | None = None
        """Set if it lacks some of the variants that its ranks and axes call for."""

    @property
    def inputs(self) -> list[PublicPort]:
        """The `name`, `dtype` and `shape` of each input. An open size is its name, or None."""
        return self._signature.public(self._signature.inputs)

    @property
    def outputs(self) -> list[PublicPort]:
        """The same for each output."""
        ports = self._signature.public(self._signature.outputs)
        if self._source and self._source.coverage == "one":
            return [port._replace(shape=(None,) * len(port.shape)) for port in ports]
        return ports

    @property
    def input_names(self) -> list[str]:
        """The names of the inputs, in the order that `run` takes a list of them."""
        return [port.name for port in self._signature.inputs]

    @property
    def output_names(self) -> list[str]:
        """The names of the outputs, in the order that `run` returns them."""
        return [port.name for port in self._signature.outputs]

    def run(self, inputs: Inputs) -> list[Array]:
        """Run on a dict of arrays by name, or a list of them by position.

        Only donated inputs are written, and the outputs belong to the caller. With target="cuda",
        inputs that are all on the GPU give outputs there, which `from_dlpack` takes without a copy.
        Such a run returns once its work is queued.
        """
        if self._defaults and isinstance(inputs, Mapping) and not self._defaults.isdisjoint(inputs):
            return self._variant(tuple(sorted(self._defaults.intersection(inputs))), ()).run(inputs)
        if self._gpu and (outputs := self._run_on_gpu(self._gpu, inputs)) is not None:
            return outputs
        # A run that fails halfway would have overwritten some of the donated inputs.
        if self._others and self._overwritten:
            return self._run_other(self._others, inputs)
        arrays = [] if self._extender else self._signature.arrange(inputs, self._overwritten)
        try:
            if self._extender:
                outputs = self._extender.run(self._signature.order(inputs), self._run_with_room)
            else:
                outputs = self._compiled.run(arrays)
        except Error as error:
            # Exporters give one name to unrelated sizes, and a growing cache is planned for a mask
            # of its own length. If the sizes do not suit the model either, the error stands.
            names = self._signature.conflicting_names(self._arrange(inputs))
            is_unplanned = self._extender is not None and "expected shape" in str(error)
            if (names or is_unplanned) and self._source and not self._source.is_text:
                with contextlib.suppress(Error):
                    return self._variant((), names, donates=not is_unplanned).run(inputs)
            if self._others:
                return self._run_other(self._others, inputs)
            raise
        if self._signature.is_encoded:
            return [
                each if each.dtype == port.dtype else each.view(port.dtype)
                for each, port in zip(outputs, self._signature.outputs, strict=True)
            ]
        return outputs

    def _run_other(self, others: Variants["Model"], inputs: Inputs) -> list[Array]:
        values = self._signature.order(inputs)

        def ask(question: Model) -> bool:
            # A gradient's cotangents come last, and decide nothing.
            return bool(question.run(values[: len(question.input_names)])[0])

        return others.find(ask).run(values)

    def _arrange(self, inputs: Inputs) -> list[Array]:
        return self._signature.arrange(inputs, self._overwritten)

    def synchronize(self) -> None:
        """Wait for the runs on GPU tensors, and raise the first error that their data caused."""
        if self._gpu:
            self._gpu.synchronize()
        for variant in list(self._variants.values()):
            variant.synchronize()

    def _run_with_room(self, values: list[Any], lengths: list[int]) -> tuple[list[Any], list[int]]:
        if not self._is_on_gpu:
            return self._compiled.run_with_room(self._arrange(values), lengths)
        # Arrays are copied whole both ways, which room would only prolong.
        outputs = self._compiled.run(self._arrange(values))
        return outputs, [outputs[at].shape[axis] for _, at, axis in self._compiled.extensions()]

    def _run_on_gpu(self, gpu: GpuRunner, inputs: Inputs) -> list[Any] | None:
        """None if the inputs are on the host."""

        def with_donors(outputs: list[Any], values: Sequence[Any]) -> list[Any]:
            return [values[each] if isinstance(each, int) else each for each in outputs]

        def extend(tensors: list[Any], lengths: list[int]) -> tuple[list[Any], list[int]]:
            tensors = [each.contiguous() for each in tensors]
            outputs, lengths = gpu.run_in_pytorch(tensors, lengths)
            return with_donors(outputs, tensors), lengths

        values = self._signature.order(inputs)
        try:
            if not gpu.suits_pytorch(values):
                is_there = any(gpu_of(value) is not None for value in values)
                return with_donors(gpu.run_by_dlpack(values), values) if is_there else None
            if self._extender:
                return self._extender.run(values, extend)
            return with_donors(gpu.run_in_pytorch(values, [])[0], values)
        except Error as error:
            if (
                self._extender
                and "expected shape" in str(error)
                and self._source
                and not self._source.is_text
            ):
                with contextlib.suppress(Error):
                    return self._variant((), (), donates=False).run(inputs)
            raise

    def report(self) -> dict[str, Any]:
        """The kernels, copies and workspace of a run, as data that `json.dumps` accepts."""
        report: dict[str, Any] = json.loads(self._compiled.report())
        return report

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file that `sessile.load` and the C library open without compiling.

        The file is replaced whole or not at all.
        """
        if not isinstance(path, str | os.PathLike) or "\0" in os.fsdecode(path):
            raise Error(f"path must be the path of a file, but is {path!r}")
        if self._origin and isinstance(source := self._origin[0].source, ModelSource):
            source.check_spared(path)
        write_file(Path(os.fsdecode(path)), lambda file: self._write(file, is_portable=True))

    def __reduce__(self) -> tuple[Callable[[bytes], "Model"], tuple[bytes]]:
        contents = io.BytesIO()
        self._write(contents, is_portable=False)
        return self._saveable().reader(), (contents.getvalue(),)

    def _write(self, file: IO[bytes], is_portable: bool) -> None:
        self._saveable().write(file.write, is_portable)

    def _saveable(self) -> Contents:
        if self._contents is None:
            raise Error("only a model from `sessile.compile` or `sessile.load` can be saved")
        if self._source and self._source.coverage == "one":
            raise Error("the model has too many variants of ranks and axes to be saved")
        return self._contents

    def _variant(self, lifted: Names, unshared: Names, donates: bool = True) -> "Model":
        """The model as `ModelSource.read` gives it for these names."""
        if (key := (lifted, unshared, donates)) not in self._variants:
            source = self._source
            assert source is not None
            choices: dict[str, Any] = {**self._choices, "schedules": None}
            if not donates:
                choices["donate"] = ()
            model = compile_graph(source.read(list(lifted), unshared)[0], **choices)
            model._encode(source.encodings)

            def build(route: Route) -> tuple[_native.Graph, bool]:
                graph, _, is_question = source.read_variant(list(lifted), unshared, route)
                return graph, is_question

            model._others = other_variants(source, choices, build)
            self._variants[key] = model
        return self._variants[key]

    def _encode(self, encodings: Mapping[str, str]) -> None:
        self._signature.encode(encodings)

    def _profile(self, inputs: Inputs) -> list[float]:
        """Run once, and return the seconds spent in each of the report's kernels."""
        return self._compiled.profile(self._arrange(inputs))


def compile_graph(graph: _native.Graph, observer: Observer | None = None, **choices: Any) -> Model:
    """Compile with the arguments of `make_options`, and no tuning records.

    The observer gets the name and the IR of each stage. It turns off the cache, which skips stages.
    """
    signature = Signature(graph)
    options = make_options(signature, **choices)
    if options.target == "cuda":
        load_packaged_nvrtc()
    if observer:
        options.cache_in(b"")
    with showing_search(choices.get("target")):
        model = Model(_native.Model(graph, options, observer), signature, options.target)
    model._choices = choices
    return model


def showing_search(target: Target | None) -> contextlib.AbstractContextManager[None]:
    """Only an accelerator's compiler can take long enough to need it."""
    if not isinstance(target, Accelerator):
        return contextlib.nullcontext()
    return showing_progress("Compiling", target._built().progress)


def warn_if_all_on_host(model: Model) -> None:
    """For callers who never see the model, and so would take it to be offloaded."""
    if not isinstance(target := model._choices.get("target"), Accelerator):
        return
    report = model.report()
    if report["host_ops"] and not report["accelerator"]["instructions"]:
        first = report["host_ops"][0]
        warnings.warn(
            f"{target!r} runs none of this graph, so the host runs it all. "
            f"For {first['op']}: {first['reason']}",
            stacklevel=2,
        )


def other_variants(
    source: ModelSource,
    choices: Mapping[str, Any],
    build: Callable[[Route], tuple[_native.Graph, bool]],
) -> Variants[Model] | None:
    """`build` gives the graph that a route leads to, and whether that is a further question."""
    if source.coverage == "all":
        return None

    def compile_route(route: Route) -> tuple[Model, bool]:
        graph, is_question = build(route)
        own = {**choices, "schedules": None}
        if is_question:
            own.update(donate=(), target="cpu")
        model = compile_graph(graph, **own)
        model._encode(source.encodings)
        return model, is_question

    return Variants(compile_route)


def make_options(
    signature: Signature,
    target: Target = "cpu",
    threads: int | None = None,
    donate: Iterable[str] = (),
    virtual_tensors: bool = True,
    fuse_contractions: bool = True,
    tf32: bool = False,
    bf16: bool = False,
    schedules: Schedules | None = None,
    cpu_variant: str = "",
    cpu_shrinkage: int = 1,
    gpu: Mapping[str, int] | None = None,
    successors: Mapping[int, int] | None = None,
    share_memory: bool = False,
) -> _native.Options:
    """The options of `compile`, and those that only adapters, tuning, tests and benchmarks set."""
    check_target(target)
    check_threads(threads)
    options = _native.Options()
    if isinstance(target, Accelerator):
        options.accelerator = target._built()
    else:
        options.target = target
    options.threads = int(threads or 0)
    options.cache_in(os.fsencode(cache_directory()))
    options.donated = signature.positions(donate)
    options.successors = dict(successors or {})
    options.share_memory = share_memory
    options.virtual_tensors = bool(virtual_tensors)
    options.fuse_contractions = bool(fuse_contractions)
    options.tf32 = bool(tf32)
    options.bf16 = bool(bf16)
    options.schedules = schedules or {}
    options.cpu_variant = cpu_variant
    options.cpu_shrinkage = cpu_shrinkage
    if gpu:
        options.schedule_for_gpu(**gpu)
    return options


def check_target(target: Target) -> None:
    if isinstance(target, Accelerator):
        return
    if not isinstance(target, str):
        raise Error(f"target must be a name such as 'cpu', or an accelerator, but is {target!r}")
    if target not in ("cpu", "cuda") and target.partition(":")[0] != "opencl":
        raise Error(f"target: expected 'cpu', 'cuda', 'opencl' or 'opencl:N', found {target!r}")


def check_threads(threads: int | None) -> None:
    if threads is not None and not (
        isinstance(threads, numbers.Integral) and 1 <= threads <= MOST_THREADS
    ):
        raise Error(f"threads must be a whole number from 1 to {MOST_THREADS}, but is {threads!r}")
