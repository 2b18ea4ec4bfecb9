"""Measures generated simulators and back ends: cycles against hand-written kernels, and times."""

import argparse
import functools
import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import accelerator_models as models
import designs
import hand_written as hand
import sessile
from sessile.isa import Accelerator, generate_backend, generate_oracle
from sessile.isa.accelerators import amx, attention_unit, gemmini, tpu, vnni

GEMMINI_PRODUCTS = [(16, 16, 16), (100, 70, 50), (1, 768, 1000), (197, 384, 333), (512, 512, 512)]
GEMMINI_PRODUCTS += [(3136, 64, 64), (49, 4608, 130)]
PERCEPTRONS = [
    (1024, (16, 16, 16)),
    (1024, (32, 64, 32)),
    (512, (64, 256, 64)),
    (500, (50, 30, 30, 30, 10)),
]
FLOATS, BYTES = "f32 f32 f32", "s8 s8 s32"


class Case(NamedTuple):
    unit: Accelerator
    name: str
    text: str
    by_hand: list[Iterator[hand.Write]]
    """The choices for each of the kernels, which run one after another."""


def products(
    unit: Accelerator,
    write: Callable[[hand.Sizes], Iterator[hand.Write]],
    types: str,
    *cases: hand.Sizes,
) -> Iterator[Case]:
    for sizes in cases:
        name = " x ".join(map(str, sizes))
        yield Case(unit, name, models.product(*sizes, types), [write(sizes)])


def single_kernels() -> Iterator[Case]:
    yield from products(gemmini(), hand.gemmini_product, BYTES, *GEMMINI_PRODUCTS)
    sizes: tuple[hand.Sizes, ...] = (16, 768, 1008), (512, 512, 512), (3136, 64, 64)
    yield from products(amx(), hand.amx_product, BYTES, *sizes)
    yield from products(tpu(), hand.tpu_product, BYTES, (128, 768, 768), (3000, 1024, 512))
    yield from products(vnni(), hand.vnni_product, "u8 s8 s32", (64, 128, 128))
    unit = attention_unit()
    for length in (64, 197, 512):
        text = models.attention(length, 64)
        yield Case(unit, f"{length} rows of 64", text, [hand.attention(length, 64)])
    sizes = (64, 128, 128), (200, 300, 100), (512, 512, 512)
    yield from products(designs.matrix_vector(), hand.matrix_vector_product, FLOATS, *sizes)
    sizes = (256, 512, 512), (1000, 768, 1000)
    yield from products(designs.partitioned(), hand.partitioned_product, FLOATS, *sizes)
    yield from products(designs.outer_product(), hand.outer_product, FLOATS, (128, 96, 128))
    sizes = (64, 32, 32), (512, 128, 128)
    yield from products(designs.reordering(), hand.reordering_product, BYTES, *sizes)
    unit = designs.convolver()
    for shape in ((8, 16, 16), (56, 64, 64)):
        name = "{0} x {0} from {1} channels to {2}".format(*shape)
        yield Case(unit, name, models.convolution(*shape), [hand.convolution(*shape)])
    by_hand = [hand.short_vector_multiply(64, 100)]
    yield Case(designs.short_vectors(rows=8), "64 x 100", models.multiply(64, 100), by_hand)


def chains() -> Iterator[Case]:
    unit = gemmini()
    for rows, widths in PERCEPTRONS:
        layers = [
            hand.gemmini_product((rows, *pair), models.SCALE) for pair in itertools.pairwise(widths)
        ]
        name = f"{rows} rows through {', '.join(map(str, widths))}"
        yield Case(unit, name, models.perceptron(rows, widths), layers)


def generated_cycles(case: Case) -> int:
    report = sessile.compile(case.text, target=case.unit).report()
    if report["host_ops"]:
        raise RuntimeError(f"left to the host: {report['host_ops']}")
    return int(report["accelerator"]["cycles"])


def print_cycles(title: str, cases: Iterator[Case]) -> None:
    print(f"\n| {title} | Generated | By hand | Ratio |\n| --- | ---: | ---: | ---: |")
    ratios = []
    for case in cases:
        generated = generated_cycles(case)
        by_hand = sum(hand.quickest(case.unit, choices)[0] for choices in case.by_hand)
        ratios.append(generated / by_hand)
        name = f"{case.unit.name}, {case.name}"
        print(f"| {name} | {generated:,} | {by_hand:,} | {ratios[-1]:.2f} |", flush=True)
    print(f"\nThe mean is {statistics.mean(ratios):.2f}, and the largest {max(ratios):.2f}.")


def cold(action: Callable[[], Any]) -> tuple[float, Any]:
    """The seconds that it takes with an empty cache, and its result."""
    with tempfile.TemporaryDirectory() as cache:
        os.environ["SESSILE_CACHE_DIR"] = cache
        start = time.perf_counter()
        result = action()
        return time.perf_counter() - start, result


def print_times(
    name: str,
    prepare: Callable[[], Callable[[], Any]],
    expected: Any,
    repeats: int = 5,
    tolerance: float = 0.02,
) -> None:
    def measure() -> tuple[float, float, float]:
        start = time.perf_counter()
        run = prepare()
        marks = [time.perf_counter()]
        for _ in range(4):
            result = run()
            marks.append(time.perf_counter())
        if np.linalg.norm(result.astype(float) - expected) > tolerance * np.linalg.norm(expected):
            raise RuntimeError(f"{name} disagrees with the CPU")
        return marks[0] - start, marks[1] - start, float(np.median(np.diff(marks[1:])))

    times = np.median([cold(measure)[1] for _ in range(repeats)], axis=0)
    print(f"| {name} | {' | '.join(f'{1e3 * seconds:,.1f}' for seconds in times)} |", flush=True)


def time_compiled(
    name: str, source: Any, inputs: Any, describe: Callable[[], Accelerator], *settings: Any
) -> None:
    def prepare() -> Callable[[], Any]:
        model = sessile.compile(source, target=generate_backend(describe()))
        return lambda: model.run(inputs)[0]

    expected = cold(lambda: sessile.compile(source).run(inputs)[0])[1].astype(float)
    print_times(name, prepare, expected, *settings)


def time_hand_written(left: Any, right: Any) -> None:
    size = len(left)
    types = {hand.LEFT: np.int8, hand.RIGHT: np.int8, hand.RESULT: np.int32}
    tensors = [{"addr": at, "shape": (size, size), "dtype": dtype} for at, dtype in types.items()]

    def prepare() -> Callable[[], Any]:
        oracle = generate_oracle(gemmini())
        *_, write = hand.gemmini_product((size, size, size))
        kernel = oracle.kernel(hbm=hand.MEMORY_BYTES, input=tensors[:2], output=tensors[2:])(
            lambda: write(oracle.api)
        )
        kernel("fsim-compile")()
        return lambda: kernel("fsim")(left, right)[0][0]

    print_times(f"Gemmini, {size} cubed, by hand", prepare, left.astype(float) @ right)


def print_all_times() -> None:
    print(
        "\n| Case | Ready (ms) | First result (ms) | Each later run (ms) |",
        "| --- | ---: | ---: | ---: |",
        sep="\n",
    )
    random = np.random.default_rng(0)
    for sizes in ((16, 16, 16), (5, 7, 3), (512, 512, 512)):
        inputs = [random.integers(-128, 128, shape, np.int8) for shape in (sizes[:2], sizes[1:])]
        time_compiled(
            f"Gemmini, {' x '.join(map(str, sizes))}", models.product(*sizes), inputs, gemmini
        )
    time_hand_written(*inputs)
    heads = list(random.normal(size=(3, 64, 64)).astype("bfloat16"))
    time_compiled("Attention, 64 rows of 64", models.attention(64, 64), heads, attention_unit)
    for layers, name in ((1, "one transformer layer"), (12, "twelve transformer layers")):
        describe = functools.partial(designs.matrix_vector, designs.RICH)
        time_compiled(f"MatrixVector, {name}", *models.transformer(layers), describe, 1)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        time_compiled("Gemmini, ResNet-50", path, models.resnet50(path), gemmini, 1)
        # Roundings that fall the other way spread through twelve quantised layers. ONNX Runtime
        # differs from itself by 3% here, with and without its optimisations.
        time_compiled("Gemmini, BERT-base", path, models.bert(path), gemmini, 1, 0.1)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print_cycles("Kernel", single_kernels())
    print_cycles("Chain", chains())
    print_all_times()


if __name__ == "__main__":
    main()
