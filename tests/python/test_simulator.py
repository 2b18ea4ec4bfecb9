"""Descriptions in TAIDL, and hand-written kernels in the simulator."""

import pickle

import jax.numpy as jnp
import numpy as np
import pytest

import sessile
from sessile.isa import Accelerator, generate_backend, generate_oracle

LOAD = """
ENTRY load {
    %bytes = u8[`@c.n * 32`] parameter(0);
    %grouped = u8[`@c.n`,8,4] reshape(%bytes);
    ROOT %Out0 = f32[`@c.n`,8] bitcast_convert(%grouped);
}
"""
STORE = """
ENTRY {
    %In1 = f32[`@c.n`,8] parameter(0);  // A comment.
    %grouped = u8[`@c.n`,8,4] bitcast_convert(%In1);
    ROOT %Out0 = u8[`@c.n*32`] reshape(%grouped);
}
"""
ROWS = np.arange(32, dtype=np.float32).reshape(4, 8) - 10


def rows_unit(load=LOAD, **options):
    unit = Accelerator("Rows")
    unit.add_data_model("rows", [32], [8], "f32")
    unit.add_initial_state("base", 0)
    memory, rows = ["d0", ["@a.address"], ["@c.n * 32"]], ["rows", ["@s.base + @a.row"], ["@c.n"]]
    for name, source, target, text in (
        ("load", memory, rows, load),
        ("store", rows, memory, STORE),
    ):
        move = unit.add_instruction(
            name, ["n"], ["address", "row"], **{"cost": "3 + @c.n", **options}
        )
        move.set_inputs([source])
        move.set_outputs([target])
        move.add_semantics(text)
    return unit


def add_unary(unit, lines, outputs=1):
    """`T` is the type of four rows, which are `x`."""
    instruction = unit.add_instruction("unary", [], ["source", "target"])
    instruction.set_inputs([["rows", ["@a.source"], [4]]])
    instruction.set_outputs([["rows", [f"@a.target + {4 * k}"], [4]] for k in range(outputs)])
    instruction.add_semantics(
        f"ENTRY{{\n%x = T parameter(0);\n{lines}\n}}".replace(" T ", " f32[4,8] ")
    )
    return instruction


def test_an_instruction_gives_no_complex_numbers():
    unit = rows_unit()
    add_unary(unit, "ROOT %y = c64[4,8] complex(%x, %x);")
    with pytest.raises(sessile.Error, match="expected real numbers"):
        kernel_of(unit, lambda api: api.unary(0, 4))("fsim")(ROWS)


def kernel_of(unit, calls, rows=4, **more):
    oracle = generate_oracle(unit)
    tensor = {"addr": 0, "shape": (4, 8), "dtype": jnp.float32}
    output = {**tensor, "addr": 128, "shape": (rows, 8)}
    return oracle.kernel(hbm=512, input=[tensor], output=[output], **more)(
        lambda: calls(oracle.api)
    )


def through_unary(api, source=0, target=8, rows=4):
    api.load(n=4, address=0, row=0)
    api.unary(source=source, target=target)
    api.store(n=rows, address=128, row=target)


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("ROOT %Out0 = T exp(%x);", np.exp(ROWS)),
        (
            "%s = f32[4] reduce_add(%x), dimensions={1}; %Out0 = T broadcast(%s), dimensions={0};",
            ROWS.sum(1, keepdims=True) + 0 * ROWS,
        ),
        (
            "%s = f32[8] reduce_min(%x), dimensions={0}; %Out0 = T broadcast(%s), dimensions={1};",
            ROWS.min(0) + 0 * ROWS,
        ),
        (
            "%c = f32[1] constant(`-7 / 2`); %b = T broadcast(%c), dimensions={};"
            "%Out0 = T select_lt(%x, %b, %b, %x);",
            np.maximum(ROWS, -4),
        ),
        ("%Out0 = T reverse(%x), dimensions={0};", ROWS[::-1]),
        ("%Out0 = T constant(`2 if 0 < 1 <= 1 and not 3 % -2 > 0 else 9`);", 2 + 0 * ROWS),
    ],
)
def test_semantics_with_shorthands(lines, expected):
    unit = rows_unit()
    add_unary(unit, lines)
    kernel = kernel_of(unit, through_unary)
    specifications, milliseconds = kernel("fsim-compile")()
    assert [each["addr"] for each in specifications] == [0]
    assert milliseconds > 0
    (result,), _ = kernel("fsim")(jnp.asarray(ROWS))
    np.testing.assert_allclose(result, expected, 1e-6)


def test_semantics_with_a_loop():
    unit = rows_unit()
    add_unary(unit, "").add_semantics("""
        more { s = (s32[], f32[4,8]) parameter(0)
            i = s32[] get-tuple-element(s), index=0
            n = s32[] constant(3)
            c = pred[] compare(i, n), direction=LT }
        double { s = (s32[], f32[4,8]) parameter(0)
            i = s32[] get-tuple-element(s), index=0
            x = f32[4,8] get-tuple-element(s), index=1
            one = s32[] constant(1)
            j = s32[] add(i, one)
            y = f32[4,8] add(x, x)
            t = (s32[], f32[4,8]) tuple(j, y) }
        ENTRY { x = f32[4,8] parameter(0)
            zero = s32[] constant(0)
            s = (s32[], f32[4,8]) tuple(zero, x)
            w = (s32[], f32[4,8]) while(s), condition=more, body=double
            Out0 = f32[4,8] get-tuple-element(w), index=1 }""")
    np.testing.assert_array_equal(kernel_of(unit, through_unary)("fsim")(ROWS)[0][0], 8 * ROWS)


def test_several_outputs_that_overlap_the_input():
    unit = rows_unit()
    add_unary(unit, "%Out0 = T negate(%x); ROOT %Out1 = T add(%x, %x);", outputs=2)
    kernel = kernel_of(unit, lambda api: through_unary(api, target=2, rows=8), rows=8)
    np.testing.assert_array_equal(kernel("fsim")(ROWS)[0][0], np.vstack([-ROWS, 2 * ROWS]))


def test_text_as_users_save_it():
    unit = rows_unit("\ufeff" + LOAD.replace("\n", "\r\n").replace("    ", "\t"))
    unit = pickle.loads(pickle.dumps(generate_backend(unit)))
    kernel = kernel_of(
        unit, lambda api: (api.load(4, 0, 3), api.store(4, row=3, address=np.int32(128)))
    )
    np.testing.assert_array_equal(kernel("fsim")(ROWS)[0][0], ROWS)


def test_loops_constants_traces_counts_and_inspection(capsys):
    def calls(api):
        api.start_loop("i", 3, -1, -1)
        api.load(n=1, address="32 * %i", row="3 - %i")
        api.end_loop()
        api.load(n=1, address=480, row=0)
        api.debug(prefix="second", data="rows[1][0:2]")
        api.store(n=4, address=128, row=0)

    constant = {"addr": 480, "shape": (8,), "dtype": np.float32, "value": np.full(8, 0.5)}
    kernel = kernel_of(rows_unit(), calls, constant=[constant])
    expected = np.vstack([np.full(8, 0.5), ROWS[2::-1]])
    np.testing.assert_array_equal(kernel("fsim")(ROWS)[0][0], expected)
    assert capsys.readouterr().out == "second: [6. 7.]\n"
    np.testing.assert_array_equal(kernel.inspect("rows[:4]"), expected)
    assert kernel("trace")()[:2] == ["load n=1, address=96, row=0", "load n=1, address=64, row=1"]
    assert kernel("counts")() == {
        "cost": 5 * 4 + 7,
        "cycles": 5 * 4 + 7,
        "engines": {"default": 5 * 4 + 7},
        "instructions": 6,
        "calls": {"load": 5, "store": 1},
        "bytes_read": {"d0": 160, "rows": 128},
        "bytes_written": {"d0": 128, "rows": 160},
    }


def test_constraints_see_the_state_before_updates_and_regions_the_state_after():
    unit = rows_unit(update=["@s.base += 2", "@s.base = @s.base * 2"], constraints=["@s.base <= 4"])
    kernel = kernel_of(unit, lambda api: (api.load(4, 0, 8), api.store(4, 128, 0)))
    np.testing.assert_array_equal(kernel("fsim")(ROWS)[0][0], ROWS)
    assert kernel.inspect("base") == 12
    with pytest.raises(sessile.Error, match=r"call 2 .* \"@s.base <= 4\" is broken"):
        kernel_of(unit, lambda api: [api.load(1, 0, 0) for _ in range(3)])("cost")()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            {"n": 4, "address": 0, "row": 29},
            r"writes out of bounds.*\[29\].*'rows' has size \[32\]",
        ),
        ({"n": 4, "address": 400, "row": 0}, r"reads out of bounds.*'d0' has size \[512\]"),
        ({"n": 1, "address": -1, "row": 0}, "reads out of bounds"),
        ({"n": -1, "address": 0, "row": 0}, "reads out of bounds"),
        ({"n": 2**62, "address": 0, "row": 0}, "overflows"),
        ({"n": 1, "address": "1 / 0", "row": 0}, "divided by zero"),
        ({"n": 1, "address": "%j", "row": 0}, "%j is not the counter of an open loop"),
        ({"n": 1.5, "address": 0, "row": 0}, "n must be an integer"),
        ({"n": 1, "address": 0}, "takes 'n', 'address', 'row'"),
    ],
)
def test_bad_calls_are_refused_with_the_instruction(call, message):
    with pytest.raises(sessile.Error, match=f"instruction 'load'.*{message}"):
        kernel_of(rows_unit(), lambda api: api.load(**call))("fsim")(ROWS)


@pytest.mark.parametrize(
    ("rule", "allowed", "refused"),
    [
        ("set_inplace", [0], [2, 8]),
        ("set_apart", [4], [0, 3]),
        ("set_no_partial_overlap", [0, 4], [1]),
    ],
)
def test_rules_of_overlap(rule, allowed, refused):
    unit = rows_unit()
    getattr(add_unary(unit, "%Out0 = T negate(%x);"), rule)([True])
    for target in allowed:
        kernel = kernel_of(unit, lambda api, target=target: through_unary(api, target=target))
        np.testing.assert_array_equal(kernel("fsim")(ROWS)[0][0], -ROWS)
    for target in refused:
        with pytest.raises(sessile.Error, match=r"instruction 'unary'.*input 0"):
            kernel_of(unit, lambda api, target=target: through_unary(api, target=target))("cost")()


def test_a_read_of_what_nothing_wrote_is_reported_in_every_run():
    kernel = kernel_of(rows_unit(), lambda api: (api.load(3, 0, 0), api.store(4, 128, 0)))
    for _ in range(2):
        with pytest.warns(
            RuntimeWarning, match=r"'store'.*call 1 .*rows\[3\], which nothing wrote"
        ):
            kernel("fsim")(ROWS)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("reshape(%bytes)", "reshape(%byte)", "line 4: 'byte' is not defined"),
        ("reshape(", "reshap(", r"reshap \(line 4\)"),
        ("`@c.n`,8,4", "`@c.m`,8,4", "line 4: .*@c.m is not defined: there are n"),
        ("`@c.n`,8,4", "`@c.n,8,4", "line 4: a backtick is not closed"),
        ("`@c.n`,8,4", "`@c.n +`,8,4", "line 4: .*found the end"),
        ("`@c.n`,8,4", f"`{'(' * 500}1{')' * 500}`", "line 4: .*nested deeper than the limit"),
        ("`@c.n`,8,4", "`@c.n`,8,3", "line 4: reshape"),
        ("f32[`@c.n`,8]", "s32[`@c.n`,8]", r"output 0 .* is int32\[\d+, 8\], .* holds float32"),
        (LOAD, "%In:@c.nx32xu8 <- hbm[@a.address];\n%In -> rows[@a.row];", "superseded"),
    ],
)
def test_mistakes_name_the_instruction_and_the_line(old, new, message):
    pattern = rf"instruction 'load' \(test_simulator.py, line \d+\).*{message}"
    with pytest.raises(sessile.Error, match=pattern):
        kernel_of(rows_unit(LOAD.replace(old, new)), lambda api: api.load(4, 0, 0))("fsim")(ROWS)
    with pytest.raises(sessile.Error, match=pattern):
        generate_backend(rows_unit(LOAD.replace(old, new)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda unit: unit.add_data_model("rows", [1], [], "s8"), "'rows' is defined twice"),
        (lambda unit: unit.add_data_model("more", [1], [], "c64"), "'c64' is not supported"),
        (lambda unit: unit.add_data_model("more", [2**40], [], "s8"), "above the limit"),
        (lambda unit: unit.add_data_model("more", 4, [], "s8"), "must be a list"),
        (lambda unit: unit.add_instruction("f(); g", [], []), "letters, digits and underscores"),
        (
            lambda unit: unit.add_instruction("f", [], [], update=["@s.x = 1"]),
            "@s.x is not defined",
        ),
        (lambda unit: add_unary(unit, "").set_inputs([["row", [0], [1]]]), "no data model 'row'"),
        (lambda unit: add_unary(unit, "").set_inputs([["rows", [0, 0], [1]]]), "needs 1 starts"),
        (lambda unit: add_unary(unit, "").set_apart([True, True]), "a flag for each of 1 inputs"),
    ],
)
def test_bad_descriptions(change, message):
    unit = rows_unit()
    with pytest.raises(sessile.Error, match=message):
        change(unit)
        generate_oracle(unit)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: kernel_of(rows_unit(), lambda api: api.lod())("cost")(), "no instruction 'lod'"),
        (lambda: kernel_of(rows_unit(), lambda api: api.end_loop())("cost")(), "no open loop"),
        (
            lambda: kernel_of(rows_unit(), lambda api: api.start_loop("i", 0, 1))("cost")(),
            "no end_loop",
        ),
        (lambda: kernel_of(rows_unit(), id)("fsim")(ROWS.T), r"expected float32\[4, 8\]"),
        (
            lambda: kernel_of(rows_unit(), id, rows=99)("fsim")(ROWS),
            "within the 512 of main memory",
        ),
        (lambda: kernel_of(rows_unit(), id)("run"), "unknown mode 'run'"),
        (lambda: generate_oracle(rows_unit()).api.load(1, 0, 0), "under its oracle's @kernel"),
    ],
)
def test_bad_kernels(action, message):
    with pytest.raises(sessile.Error, match=message):
        action()
