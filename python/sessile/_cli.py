"""The `sessile` command."""

import argparse
import contextlib
import json
import math
import os
import re
import shutil
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from sessile import __version__, _native
from sessile._arrays import (
    fixed_shapes,
    input_files,
    open_sizes,
    read_arrays,
    seeded_arrays,
    write_arrays,
)
from sessile._bench import race
from sessile._compile import DEFAULT_SECONDS, compile_model
from sessile._devices import list_devices
from sessile._error import Error
from sessile._explain import measurement, page, simulation, terminal
from sessile._explain.tables import counted
from sessile._files import check_spared, write_text
from sessile._model import Model, check_threads, make_options, showing_search
from sessile._recipe import Recipe
from sessile._saving import is_saved_model, load
from sessile._signature import Array, Signature
from sessile._source import ModelSource, read_model
from sessile._taidl.description import Accelerator
from sessile._targets import find_target
from sessile._tune import tuner
from sessile._waiting import showing_progress

MODEL_HELP = "an ONNX, StableHLO or HLO file"
STAGES = ("graph", "plan", "loop", "llvm", "cuda", "opencl")


def gather_inputs(
    signature: Signature, paths: list[Path], sizes: dict[str, int]
) -> dict[str, Array]:
    if not paths:
        sizes = open_sizes(signature.inputs, sizes)
        listed = ", ".join(f"{name}={size}" for name, size in sizes.items())
        note = f" with {listed} (set with --size)" if sizes else ""
        print(f"No --input given: using seeded random inputs{note}.", file=sys.stderr)
        return seeded_arrays(signature.inputs, sizes)
    arrays = signature.arrange(read_arrays(paths, signature.inputs))
    pairs = zip(signature.inputs, arrays, strict=True)
    return {port.name: array.view(port.dtype) for port, array in pairs}


def options_of(arguments: argparse.Namespace) -> dict[str, Any]:
    """The arguments of `sessile.compile` that the flags give."""
    names = ("target", "threads", "donate", "virtual_tensors", "fuse_contractions", "tf32", "bf16")
    return {name: getattr(arguments, name) for name in names}


def compiling(arguments: argparse.Namespace) -> contextlib.AbstractContextManager[None]:
    """An accelerator's compiler shows its own progress."""
    is_quiet = isinstance(arguments.target, Accelerator) or getattr(arguments, "print_ir", False)
    return contextlib.nullcontext() if is_quiet else showing_progress("Compiling")


def refuse_accelerator(arguments: argparse.Namespace) -> None:
    if isinstance(arguments.target, Accelerator):
        raise Error("an accelerator is simulated, so it has cycles and no times: see `explain`")


def paths_of_inputs(arguments: argparse.Namespace) -> list[Path]:
    given: list[Path] = arguments.input
    beside: Path = arguments.model.with_suffix(".npz")
    return given or ([beside] if not arguments.size and beside.is_file() else [])


def check_inputs_spared(paths: list[Path], output: Path | None) -> None:
    for path in input_files(paths):
        check_spared(path, output, "the inputs")


def inputs_for_timing(signature: Signature, arguments: argparse.Namespace) -> dict[str, Array]:
    check_threads(arguments.threads)
    signature.positions(arguments.donate)
    if (paths := paths_of_inputs(arguments)) != arguments.input:
        print(f"No --input given: using {paths[0]}.", file=sys.stderr)
    return gather_inputs(signature, paths, dict(arguments.size))


def read_source(path: Path) -> tuple[_native.Graph, ModelSource, Signature]:
    with showing_progress("Reading"):
        graph, source = read_model(path)
    signature = Signature(graph)
    signature.encode(source.encodings)
    return graph, source, signature


def open_saved(arguments: argparse.Namespace) -> Model:
    switches = arguments.virtual_tensors and arguments.fuse_contractions
    is_rounded = arguments.tf32 or arguments.bf16
    prints = getattr(arguments, "print_ir", False)
    if arguments.target != "cpu" or arguments.donate or prints or is_rounded or not switches:
        raise Error("a saved model keeps the options of its compile, apart from --threads")
    with showing_progress("Loading"):
        return load(arguments.model, arguments.threads)


def run(arguments: argparse.Namespace) -> None:
    def print_stage(stage: str, text: str) -> None:
        if stage in arguments.print_ir or (stage in STAGES and "all" in arguments.print_ir):
            print(f"=== {stage} ===\n{text.rstrip()}", file=sys.stderr, flush=True)

    check_spared(arguments.model, arguments.output)
    check_inputs_spared(arguments.input, arguments.output)
    start = time.perf_counter()
    if is_saved := is_saved_model(arguments.model):
        model = open_saved(arguments)
        import_seconds = time.perf_counter() - start
        inputs = gather_inputs(model._signature, arguments.input, dict(arguments.size))
        start = time.perf_counter()
    else:
        graph, source, signature = read_source(arguments.model)
        if arguments.output:
            source.check_spared(arguments.output)
        import_seconds = time.perf_counter() - start
        inputs = gather_inputs(signature, arguments.input, dict(arguments.size))
        start = time.perf_counter()
        observer = print_stage if arguments.print_ir else None
        with compiling(arguments):
            model = compile_model(source, graph, options_of(arguments), observer)
    compiled = time.perf_counter()
    results = model.run(inputs)
    compile_seconds, run_seconds = import_seconds + compiled - start, time.perf_counter() - compiled

    outputs = dict(zip(model.output_names, results, strict=True))
    if arguments.output:
        write_arrays(arguments.output, outputs)
    if arguments.json:
        summary = {
            "compile_seconds": compile_seconds,
            "run_seconds": run_seconds,
            "outputs": [
                {"name": name, "dtype": array.dtype.name, "shape": array.shape}
                for name, array in outputs.items()
            ],
            "report": model.report(),
        }
        print(json.dumps(summary, indent=2))
        return
    verb = "Loaded" if is_saved else "Compiled"
    print(f"{verb} in {compile_seconds:.2f} s. The first run took {1e3 * run_seconds:.2f} ms.")
    for name, array in outputs.items():
        values = [str(value) for value in array.flat[:6]] + ["..."] * (array.size > 6)
        label = name if name.isprintable() else repr(name)
        print(f"{label}: {array.dtype.name}{list(array.shape)} = {' '.join(values)}")


def compile(arguments: argparse.Namespace) -> None:
    start = time.perf_counter()
    graph, source, signature = read_source(arguments.model)
    if arguments.size:
        shapes = fixed_shapes(signature.inputs, dict(arguments.size))
        graph, source = read_model(arguments.model, shapes)
    if arguments.output:
        source.check_spared(arguments.output)
    if arguments.emit is None:
        if arguments.architecture:
            raise Error("--architecture needs --emit: otherwise the GPU decides")
        with compiling(arguments):
            model = compile_model(source, graph, options_of(arguments))
            if arguments.output:
                model.save(arguments.output)
        report = model.report()
        seconds = time.perf_counter() - start
        summary = {"compile_seconds": seconds, "report": report}
        message = f"Compiled {counted(len(report['kernels']), 'kernel')} in {seconds:.2f} s."
    else:
        if arguments.output:
            raise Error("--emit writes source, and cannot be given with --output")
        if arguments.target not in ("cuda", "opencl"):
            raise Error(
                f"--emit needs --target cuda or --target opencl, but it is {arguments.target!r}"
            )
        options = make_options(Signature(graph), **options_of(arguments))
        if arguments.target == "cuda":
            files = _native.cuda_sources(graph, options, arguments.architecture or 90)
        elif arguments.architecture:
            raise Error("--architecture needs --target cuda")
        else:
            files = _native.opencl_sources(graph, options)
        for name in files:
            source.check_spared(arguments.emit / name)
        arguments.emit.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            write_text(arguments.emit / name, text)
        summary = {"files": list(files)}
        message = f"Wrote {counted(len(files), 'file')} to {arguments.emit}."
    print(json.dumps(summary, indent=2) if arguments.json else message)


def explain(arguments: argparse.Namespace) -> None:
    check_spared(arguments.model, arguments.html)
    check_inputs_spared(paths_of_inputs(arguments), arguments.html)
    if is_saved_model(arguments.model):
        model = open_saved(arguments)
        inputs = inputs_for_timing(model._signature, arguments)
    else:
        graph, source, signature = read_source(arguments.model)
        if arguments.html:
            source.check_spared(arguments.html)
        inputs = inputs_for_timing(signature, arguments)
        with compiling(arguments):
            model = compile_model(source, graph, options_of(arguments))
    if isinstance(target := model._choices.get("target"), Accelerator):
        # Open sizes are compiled for in a run.
        with showing_search(target):
            explanation = simulation.simulate(arguments.model.name, model, inputs)
    else:
        explanation = measurement.measure(arguments.model.name, model, inputs, arguments.seconds)
    if arguments.html:
        write_text(arguments.html, page.render(explanation))
        print(f"Wrote {arguments.html}.", file=sys.stderr)
    if arguments.json:
        print(json.dumps(explanation, indent=2))
    else:
        width = shutil.get_terminal_size((120, 0)).columns
        print(terminal.describe(explanation, width, arguments.all))


def bench(arguments: argparse.Namespace) -> None:
    refuse_accelerator(arguments)
    is_saved = is_saved_model(arguments.model)
    signature = open_saved(arguments)._signature if is_saved else read_source(arguments.model)[2]
    inputs = inputs_for_timing(signature, arguments)
    rules = race.Rules(
        threads=arguments.threads or _native.default_threads(),
        target=arguments.target,
        donate=arguments.donate,
        virtual_tensors=arguments.virtual_tensors,
        fuse_contractions=arguments.fuse_contractions,
        tf32=arguments.tf32,
        bf16=arguments.bf16,
        peers=arguments.peer or race.PEERS,
        rounds=arguments.rounds,
        seconds=arguments.seconds,
        tolerance=arguments.tolerance,
    )
    with showing_progress("Racing"):
        result = race.race(arguments.model, inputs, signature.outputs, rules)
    print(json.dumps(result, indent=2) if arguments.json else race.describe(result))
    if result["engines"]["sessile"]["agrees"] is False:
        raise Error(
            f"the outputs differ from those of {result['reference']} "
            f"by more than the tolerance of {rules.tolerance:g}"
        )


def tune(arguments: argparse.Namespace) -> None:
    refuse_accelerator(arguments)
    graph, source = read_model(arguments.model)
    signature = Signature(graph)
    inputs = signature.arrange(inputs_for_timing(signature, arguments))
    job = tuner.make_job(Recipe(source), signature, options_of(arguments), inputs)
    result = tuner.tune(job, arguments.seconds, arguments.ray)
    print(json.dumps(result, indent=2) if arguments.json else tuner.describe(result))


def devices(arguments: argparse.Namespace) -> None:
    found = list_devices()
    if arguments.json:
        print(json.dumps(found, indent=2))
        return
    for device in found:
        print(f"{device.pop('target')}: {device.pop('name')}")
        for key, value in device.items():
            print(f"  {key.replace('_', ' ')}: {value}")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"sessile: error: {message} (see `{self.prog} --help`)\n")


def named_size(text: str) -> tuple[str, int]:
    name, _, size = text.rpartition("=")
    if not name or not size.isdecimal():
        raise argparse.ArgumentTypeError(f"expected NAME=SIZE, such as batch=8, but got {text!r}")
    return name, int(size)


def architecture(text: str) -> int:
    if not re.fullmatch(r"sm_[0-9]{2,3}a?", text):
        raise argparse.ArgumentTypeError(f"expected a name such as sm_80, but got {text!r}")
    return int(text.strip("sm_a"))


def positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"expected a positive number, but got {text!r}")
        return value

    return number


def add_size_argument(parser: "argparse._ActionsContainer", meaning: str) -> None:
    parser.add_argument(
        "--size",
        type=named_size,
        action="append",
        default=[],
        metavar="NAME=SIZE",
        help=f"{meaning}; may be repeated",
    )


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help=MODEL_HELP)
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--input",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="inputs by name in a .npz file, one input in a .npy or .pb file, or a folder of "
        "ONNX's test data; may be repeated",
    )
    add_size_argument(source, "the size of an open dimension in seeded inputs (default: 1)")
    add_compiler_arguments(parser)


def add_compiler_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--target",
        default="cpu",
        help="one of `sessile devices`, an accelerator that ships, such as gemmini, or "
        "FILE.py:FUNCTION, which describes one (default: cpu)",
    )
    parser.add_argument("--threads", type=int, metavar="N", help="default: all usable cores")
    parser.add_argument(
        "--donate",
        action="append",
        default=[],
        metavar="NAME",
        help="an input that a run may update in place; may be repeated",
    )
    for switch, meaning in (
        ("virtual_tensors", "make each data-movement operator a real copy"),
        ("fuse_contractions", "keep at most one matrix product or convolution in a kernel"),
    ):
        flag = f"--no-{switch.replace('_', '-')}"
        parser.add_argument(flag, dest=switch, action="store_false", help=meaning)
    parser.add_argument(
        "--tf32", action="store_true", help="let Tensor Cores round float32 operands to TF32"
    )
    parser.add_argument(
        "--bf16", action="store_true", help="let a CPU round float32 operands to bfloat16"
    )


def make_parser() -> argparse.ArgumentParser:
    parser = Parser(
        prog="sessile",
        description="Compile ONNX models to native code and run them.",
        epilog="example: sessile run model.onnx",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"sessile {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(
        action: Callable[[argparse.Namespace], None], summary: str, example: str
    ) -> argparse.ArgumentParser:
        command = commands.add_parser(
            action.__name__,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            epilog=f"example:\n  sessile {action.__name__} {example}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        command.add_argument("--json", action="store_true", help="print the result as JSON")
        command.set_defaults(action=action)
        return command

    command = add_command(
        run, "compile a model and run it once", "model.onnx --input inputs.npz --output outputs.npz"
    )
    add_model_arguments(command)
    command.add_argument("--output", type=Path, metavar="FILE", help="write the outputs as .npz")
    command.add_argument(
        "--print-ir",
        choices=(*STAGES, *_native.pass_names(), "all"),
        metavar="STAGE",
        action="append",
        default=[],
        help="print the IR after a stage or a pass to standard error; may be repeated: %(choices)s",
    )

    command = add_command(
        compile,
        "compile a model and save it, or write its CUDA or OpenCL source",
        "model.onnx -o model.sessile",
    )
    command.add_argument("model", type=Path, help=MODEL_HELP)
    command.add_argument("-o", "--output", type=Path, metavar="FILE", help="save the model")
    add_size_argument(command, "fix an open dimension")
    add_compiler_arguments(command)
    command.add_argument(
        "--emit", type=Path, metavar="DIR", help="write the kernels' source; needs no GPU"
    )
    command.add_argument(
        "--architecture", type=architecture, help="the GPU for --emit (default: sm_90)"
    )

    command = add_command(
        explain,
        "show a model's kernels, copies, virtual tensors and memory, with measured times",
        "model.onnx --html model.html",
    )
    add_model_arguments(command)
    command.add_argument("--html", type=Path, metavar="FILE", help="also write one web page")
    command.add_argument("--all", action="store_true", help="print every row and source node")
    command.add_argument(
        "--seconds",
        type=positive(float),
        default=1.0,
        metavar="N",
        help="how long to measure for (default: %(default)s)",
    )

    command = add_command(
        bench,
        "race a model against ONNX Runtime and OpenVINO, and check its outputs",
        "model.onnx --size batch_size=8 --size sequence_length=128",
    )
    add_model_arguments(command)
    command.add_argument(
        "--peer", choices=race.PEERS, action="append", help="race only this peer; may be repeated"
    )
    for name, kind, meaning in (
        ("rounds", int, "how many times each engine is started"),
        ("seconds", float, "how long each engine is timed in a round"),
        ("tolerance", float, "the largest relative error of an output"),
    ):
        command.add_argument(
            f"--{name}",
            type=positive(kind),
            default=getattr(race.Rules, name),
            metavar="N",
            help=f"{meaning} (default: %(default)s)",
        )

    command = add_command(
        tune, "search for faster schedules, and remember them", "model.onnx --seconds 60"
    )
    add_model_arguments(command)
    command.add_argument(
        "--seconds",
        type=positive(float),
        default=DEFAULT_SECONDS,
        metavar="N",
        help="the time budget (default: %(default)s)",
    )
    command.add_argument(
        "--ray", metavar="ADDRESS", help="measure on the like devices of this Ray cluster"
    )

    add_command(devices, "list the targets that this machine can run", "--json")
    return parser


def main(words: Sequence[str] | None = None) -> int:
    arguments = make_parser().parse_args(words)
    try:
        if "target" in arguments:
            arguments.target = find_target(arguments.target)
        arguments.action(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        # Python flushes again when it exits, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (Error, OSError) as error:
        print(f"sessile: error: {error}", file=sys.stderr)
        return 1
    except MemoryError as error:
        print(f"sessile: error: out of memory: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
