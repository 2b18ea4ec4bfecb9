"""The timing rules of engines, and generated code against hand-written kernels."""

import random
import statistics

import numpy as np
import pytest

import accelerator_models as models
import accelerators as benchmark
import designs
import hand_written as hand
import sessile
from sessile.isa import Accelerator, generate_oracle
from sessile.isa.accelerators import amx, attention_unit, gemmini, tpu, vnni
from support import interpret, relative_error

SIZES = {"d0": 9000, "near": 64, "far": 5000}
REGISTERS = ("first", "second")


def random_copies(choice, engines):
    """Each instruction copies strided rows, and may read a register or set one."""
    unit, instructions = Accelerator("Copies"), {}
    for name in ("near", "far"):
        unit.add_data_model(name, [SIZES[name]], [], "u8")
    for name in REGISTERS:
        unit.add_initial_state(name, 0)
    for number in range(8):
        source, target = choice.choices(list(SIZES), k=2)
        reads, sets = (choice.choice([None, None, *REGISTERS]) for _ in range(2))
        engine = choice.choice(engines)
        instruction = unit.add_instruction(
            f"copy{number}",
            ["rows", "columns", "cost"],
            ["x", "x_row", "x_column", "to", "to_row", "to_column"],
            cost="@c.cost",
            update=[f"@s.{sets} = @c.cost"] if sets else [],
            constraints=[f"@s.{reads} >= 0"] if reads else [],
            engine=engine,
        )
        ports = [
            [buffer, [f"@a.{at}"], ["@c.rows", "@c.columns"], [f"@a.{at}_row", f"@a.{at}_column"]]
            for buffer, at in ((source, "x"), (target, "to"))
        ]
        instruction.set_inputs(ports[:1])
        instruction.set_outputs(ports[1:])
        instruction.add_semantics("ENTRY { x = u8[`@c.rows`,`@c.columns`] parameter(0) }")
        instructions[f"copy{number}"] = engine or "default", source, target, reads, sets
    return unit, instructions


def random_call(choice, name, engine, source, target, reads, sets):
    rows, columns = choice.randint(1, 4), choice.randint(1, 6)
    arguments = {"rows": rows, "columns": columns, "cost": choice.choice([0, 1, 2, 5, 17])}
    touched = []
    for buffer, at, register in ((source, "x", reads), (target, "to", sets)):
        row, column = choice.choice([(columns, 1), (8, 1), (1, rows), (-7, 1), (1, -5), (13, 2)])
        offsets = [i * row + j * column for i in range(rows) for j in range(columns)]
        # Close together, so that they meet, and across the ends of pages.
        start = choice.randint(0, 10) + choice.choice([0, 4080][: 1 + (buffer != "near")])
        start -= min(offsets)
        arguments |= {at: start, f"{at}_row": row, f"{at}_column": column}
        touched.append({(buffer, start + each) for each in offsets} | {register} - {None})
    return name, arguments, engine, *touched


def cycle_by_cycle(calls):
    """On each cycle, an idle engine starts its next call if nothing unfinished is in its way."""
    queues = {}
    for number, call in enumerate(calls):
        queues.setdefault(call[2], []).append(number)
    waiting, running, cycle = set(range(len(calls))), {}, 0

    def is_blocked(number):
        *_, reads, writes = calls[number]
        return any(
            calls[other][4] & (reads | writes) or calls[other][3] & writes
            for other in waiting
            if other < number
        )

    while True:
        has_changed = True
        while has_changed:
            has_changed = False
            for engine, queue in queues.items():
                if engine in running and running[engine] == 0:
                    del running[engine]
                    waiting.remove(queue.pop(0))
                    has_changed = True
                elif engine not in running and queue and not is_blocked(queue[0]):
                    running[engine] = calls[queue[0]][1]["cost"]
                    has_changed = True
        if not waiting:
            return cycle
        running = {engine: left - 1 for engine, left in running.items()}
        cycle += 1


@pytest.mark.parametrize("seed", range(60))
def test_cycles_are_those_of_a_model_that_goes_cycle_by_cycle(seed):
    choice = random.Random(seed)
    engines = [None, "a", "b", "c"][: 1 + seed % 4]
    unit, instructions = random_copies(choice, engines)
    names = choice.choices(list(instructions), k=120)
    calls = [random_call(choice, name, *instructions[name]) for name in names]
    oracle = generate_oracle(unit)

    @oracle.kernel(hbm=SIZES["d0"])
    def kernel():
        for name, arguments, *_ in calls:
            getattr(oracle.api, name)(**arguments)

    counts = kernel("counts")()
    assert counts["cycles"] == cycle_by_cycle(calls)
    assert counts["engines"] == {
        engine: sum(call[1]["cost"] for call in calls if call[2] == engine)
        for engine, *_ in instructions.values()
    }
    assert counts["cost"] == sum(counts["engines"].values())
    assert len(engines) > 1 or counts["cycles"] == counts["cost"]


def test_too_many_engines_are_refused():
    unit = Accelerator("Busy")
    for number in range(17):
        unit.add_instruction(f"idle{number}", [], [], engine=f"engine{number}")
    with pytest.raises(sessile.Error, match="17 engines, above the limit of 16"):
        generate_oracle(unit)


def numbers(dtype, *shape):
    return np.random.default_rng(shape).integers(0 if dtype == "u1" else -9, 9, shape).astype(dtype)


def results_of(unit, choices, inputs, expected):
    oracle = generate_oracle(unit)
    *given, result = [
        {"addr": address, "shape": tensor.shape, "dtype": tensor.dtype}
        for address, tensor in [
            *zip((hand.LEFT, hand.RIGHT, hand.BIAS), inputs, strict=False),
            (hand.RESULT, expected),
        ]
    ]
    wrap = oracle.kernel(hbm=hand.MEMORY_BYTES, input=given, output=[result])
    choices = list(choices)
    assert choices
    for write in choices[:: 1 + len(choices) // 6]:
        yield wrap(lambda write=write: write(oracle.api))("fsim")(*inputs)[0][0]


def in_fours(a, b):
    return a, b.reshape(len(b) // 4, 4, -1).transpose(0, 2, 1).copy()


@pytest.mark.parametrize(
    ("describe", "write", "types", "sizes", "arrange"),
    [
        (gemmini, hand.gemmini_product, "i1 i1 i4", (70, 130, 37), None),
        (amx, hand.amx_product, "i1 i1 i4", (80, 128, 48), in_fours),
        (vnni, hand.vnni_product, "u1 i1 i4", (11, 24, 80), in_fours),
        (tpu, hand.tpu_product, "i1 i1 i4", (150, 512, 512), None),
        (designs.matrix_vector, hand.matrix_vector_product, "f4 f4 f4", (70, 300, 100), None),
        (designs.partitioned, hand.partitioned_product, "f4 f4 f4", (200, 600, 300), None),
        (designs.outer_product, hand.outer_product, "f4 f4 f4", (48, 9, 64), lambda a, b: (a.T, b)),
        (designs.reordering, hand.reordering_product, "i1 i1 i4", (100, 48, 32), None),
    ],
)
def test_hand_written_products_are_right(describe, write, types, sizes, arrange):
    left, right, result = types.split()
    a, b = numbers(left, *sizes[:2]), numbers(right, *sizes[1:])
    expected = a.astype(result) @ b
    for found in results_of(
        describe(), write(sizes), arrange(a, b) if arrange else (a, b), expected
    ):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    ("unit", "choices", "text", "inputs", "tolerance"),
    [
        (
            designs.convolver(),
            hand.convolution(10, 40, 40),
            models.convolution(10, 40, 40),
            [numbers("f4", 1, 12, 12, 40), numbers("f4", 3, 3, 40, 40)],
            0,
        ),
        (
            designs.short_vectors(8),
            hand.short_vector_multiply(24, 21),
            models.multiply(24, 21),
            list(numbers("f4", 2, 24, 21)),
            0,
        ),
        (
            attention_unit(),
            hand.attention(100, 32),
            models.attention(100, 32),
            list((numbers("f4", 3, 100, 32) / 16).astype("bfloat16")),
            0.01,
        ),
        (
            gemmini(),
            hand.gemmini_product((40, 50, 30), models.SCALE),
            models.perceptron(40, (50, 30)),
            [9 * numbers("i1", 40, 50), 9 * numbers("i1", 50, 30), 999 * numbers("i4", 30)],
            0,
        ),
    ],
)
def test_other_hand_written_kernels_are_right(unit, choices, text, inputs, tolerance):
    (expected,) = interpret(text, inputs)
    for found in results_of(unit, choices, inputs, expected):
        assert relative_error(found, expected) <= tolerance


def test_generated_code_takes_about_the_cycles_of_hand_written_code():
    bytes_, floats = benchmark.BYTES, benchmark.FLOATS
    cases = [
        *benchmark.products(gemmini(), hand.gemmini_product, bytes_, (100, 70, 50), (1, 300, 40)),
        *benchmark.products(amx(), hand.amx_product, bytes_, (128, 256, 96)),
        *benchmark.products(tpu(), hand.tpu_product, bytes_, (700, 512, 512)),
        *benchmark.products(vnni(), hand.vnni_product, "u8 s8 s32", (16, 64, 64)),
        *benchmark.products(
            designs.matrix_vector(), hand.matrix_vector_product, floats, (128, 256, 128)
        ),
        *benchmark.products(
            designs.partitioned(), hand.partitioned_product, floats, (512, 512, 1024)
        ),
        *benchmark.products(designs.outer_product(), hand.outer_product, floats, (64, 40, 64)),
        *benchmark.products(designs.reordering(), hand.reordering_product, bytes_, (64, 32, 32)),
        benchmark.Case(attention_unit(), "", models.attention(256, 64), [hand.attention(256, 64)]),
        benchmark.Case(
            designs.short_vectors(8),
            "",
            models.multiply(32, 60),
            [hand.short_vector_multiply(32, 60)],
        ),
    ]
    ratios = [
        benchmark.generated_cycles(case) / hand.quickest(case.unit, *case.by_hand)[0]
        for case in cases
    ]
    assert statistics.mean(ratios) <= 1.1, ratios
    assert max(ratios) <= 1.5, ratios


def test_a_chain_takes_fewer_cycles_than_its_layers():
    case = next(benchmark.chains())
    by_hand = sum(hand.quickest(case.unit, choices)[0] for choices in case.by_hand)
    assert benchmark.generated_cycles(case) < by_hand
