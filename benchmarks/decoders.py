"""Races `sessile.Decoder` against ONNX Runtime, and against llama.cpp where it is installed.

Each engine runs alone in a process of its own, reads a prompt and then generates tokens.
"""

import argparse
import importlib.util
import itertools
import json
import os
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

Generate = Callable[[list[int]], Iterator[int]]
STEPS = 64
THREADS = len(os.sched_getaffinity(0))


def open_sessile(path: Path, length: int) -> Generate:
    import sessile

    return sessile.Decoder(path, threads=THREADS).generate


def open_onnxruntime(path: Path, length: int) -> Generate:
    """A quantised model's spelling lets each past and present cache be bound to one buffer."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    pasts = session.get_inputs()[2:]
    is_shared = not path.stem.endswith("f32")

    def generate(tokens: list[int]) -> Iterator[int]:
        shape = (1, pasts[0].shape[1], length if is_shared else 0, pasts[0].shape[3])
        caches = [
            onnxruntime.OrtValue.ortvalue_from_numpy(np.zeros(shape, np.float32)) for _ in pasts
        ]
        for total in itertools.count(len(tokens)):
            binding = session.io_binding()
            binding.bind_cpu_input("input_ids", np.array([tokens]))
            binding.bind_cpu_input("attention_mask", np.ones((1, total), np.int64))
            binding.bind_output("logits")
            for port, cache in zip(pasts, caches, strict=True):
                binding.bind_ortvalue_input(port.name, cache)
                if is_shared:
                    binding.bind_ortvalue_output(port.name.replace("past", "present"), cache)
                else:
                    binding.bind_output(port.name.replace("past", "present"))
            session.run_with_iobinding(binding)
            logits, *grown = binding.get_outputs()
            caches, tokens = caches if is_shared else grown, [int(logits.numpy().argmax())]
            yield tokens[0]

    return generate


def open_llama_cpp(path: Path, length: int) -> Generate:
    import llama_cpp as library

    library.llama_backend_init()
    model = library.llama_model_load_from_file(
        os.fsencode(path.with_suffix(".gguf")), library.llama_model_default_params()
    )
    settings = library.llama_context_default_params()
    settings.n_ctx = settings.n_batch = length
    settings.n_threads = settings.n_threads_batch = THREADS
    context = library.llama_init_from_model(model, settings)
    vocabulary = library.llama_vocab_n_tokens(library.llama_model_get_vocab(model))

    def generate(tokens: list[int]) -> Iterator[int]:
        library.llama_memory_clear(library.llama_get_memory(context), True)
        while True:
            given = (library.llama_token * len(tokens))(*tokens)
            if library.llama_decode(context, library.llama_batch_get_one(given, len(tokens))):
                raise RuntimeError("llama.cpp failed to decode")
            logits = library.llama_get_logits_ith(context, -1)
            tokens = [int(np.ctypeslib.as_array(logits, (vocabulary,)).argmax())]
            yield tokens[0]

    return generate


ENGINES = {"sessile": open_sessile, "onnxruntime": open_onnxruntime, "llama_cpp": open_llama_cpp}


def time_engine(engine: str, path: Path, length: int) -> dict[str, float]:
    generate = ENGINES[engine](path, length + STEPS + 1)
    prompt = np.random.default_rng(0).integers(0, 10000, length).tolist()
    list(itertools.islice(generate(prompt[:32]), 4))
    times = [time.perf_counter()]
    times += [time.perf_counter() for _ in itertools.islice(generate(prompt), STEPS + 1)]
    first, *steps = np.diff(times)
    peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    return {"prompt": length / first, "decoding": 1 / np.median(steps), "memory": int(peak) / 976.6}


def race(path: Path, length: int, rounds: int, bandwidth: float) -> str:
    import report
    from run import ask

    engines = [engine for engine in ENGINES if importlib.util.find_spec(engine)]
    runs: dict[str, list[Any]] = {engine: [] for engine in engines}
    for _, engine in itertools.product(range(rounds), engines):
        words = (path.stem, "--models", path.parent, "--engine", engine, "--prompt", length)
        runs[engine].append(ask(__file__, *words))
    texts = [path.stem, str(length)]
    for key, best in (("prompt", max), ("decoding", max), ("memory", min)):
        ours, *peers = (statistics.median(run[key] for run in runs[each]) for each in engines)
        figures = [f"{figure:.{1 if figure < 100 else 0}f}" for figure in (ours, *peers)]
        texts += [" / ".join([*figures, "-"][: len(ENGINES)]), f"{ours / best(peers):.2f}"]
    return report.cells([*texts, f"{bandwidth / read_bytes(path, length):.0f}"])


def read_bytes(path: Path, length: int) -> float:
    """By one step: the weights, with a float16 scale for each block, and the float32 caches."""
    from decoder_workloads import BLOCK, MODELS

    shape = MODELS[path.stem]
    keys = shape.groups * shape.head
    columns = shape.layers * (2 * shape.width + 2 * keys + 3 * shape.hidden) + shape.vocabulary
    size = shape.bits / 8 + (2 / BLOCK if shape.bits < 32 else 0)
    return columns * shape.width * size + 2 * 4 * shape.layers * keys * (length + STEPS / 2)


def main() -> None:
    root = Path(__file__).resolve().parents[1]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="decoders (default: all)")
    parser.add_argument("--models", type=Path, default=root / "build/models")
    parser.add_argument("--prompt", type=int, nargs="+", default=[512], help="its lengths")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--engine", choices=ENGINES, help="time this one alone, and print JSON")
    parser.add_argument("--publish", action="store_true", help="also put the results in docs/")
    arguments = parser.parse_args()
    if arguments.engine:
        path = arguments.models / f"{arguments.names[0]}.onnx"
        print(json.dumps(time_engine(arguments.engine, path, arguments.prompt[0])))
        return

    # These would count towards the memory of an engine.
    import report
    from decoder_workloads import MODELS, write
    from sessile._native import measure_peaks

    arguments.models.mkdir(parents=True, exist_ok=True)
    paths = [arguments.models / f"{name}.onnx" for name in arguments.names or MODELS]
    for path in paths:
        if not path.exists():
            write(MODELS[path.stem], path)
    bandwidth = measure_peaks(THREADS)["bytes_per_second"]
    rows = [
        race(path, length, arguments.rounds, bandwidth)
        for length, path in itertools.product(arguments.prompt, paths)
    ]
    heading = ["Decoder", "Prompt", "Prompt, tokens/s", "Speed-up", "Decoding, tokens/s"]
    heading += ["Speed-up", "Memory, MB", "Over the leaner peer's", "Bandwidth's limit, tokens/s"]
    print(table := report.table(heading, 1, rows))
    if arguments.publish:
        report.replace_section(root / "docs/language-models.md", "decoders.py", table)


if __name__ == "__main__":
    main()
