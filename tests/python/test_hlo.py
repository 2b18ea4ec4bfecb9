"""The importers of StableHLO and HLO, against JAX's own back end and on faulty text."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.lib import xla_client

import sessile
from jax_programs import PROGRAMS, flattened, floats
from sessile import _native
from support import ROOT, assert_matches_differences, assert_same, interpret

SHORT = """
module @sums {
  func.func @main(%x: tensor<2x3xf32>) -> tensor<2xf32> {
    %zero = stablehlo.constant dense<0.0> : tensor<f32>
    %0 = stablehlo.multiply %x, %x : tensor<2x3xf32>
    %1 = stablehlo.reduce(%0 init: %zero) applies stablehlo.add across dimensions = [1]
      : (tensor<2x3xf32>, tensor<f32>) -> tensor<2xf32>
    return %1 : tensor<2xf32>
  }
}
"""
HLO = """
HloModule sums
%plus (a: f32[], b: f32[]) -> f32[] {
  %a = f32[] parameter(0)
  %b = f32[] parameter(1)
  ROOT %sum = f32[] add(f32[] %a, f32[] %b)
}
ENTRY %main (x: f32[2,3]) -> f32[2]{0} {
  x = f32[2,3]{1,0} parameter(0), metadata={op_name="a } brace"}
  zero = f32[] constant(0)
  squares = f32[2,3] multiply(x, x)
  ROOT sums = f32[2] reduce(squares, zero), dimensions={1}, to_apply=%plus
}
"""
X = np.arange(6, dtype=np.float32).reshape(2, 3)


def texts_of(lowered):
    options = xla_client.hlo.HloPrintOptions()
    options.print_large_constants = True
    return {
        "short": lowered.as_text(),
        "located": lowered.as_text(debug_info=True),
        "generic": lowered.compiler_ir().operation.get_asm(print_generic_op_form=True),
        "hlo": lowered.compiler_ir("hlo").as_hlo_text(True),
        "optimised": lowered.compile().runtime_executable().hlo_modules()[0].to_string(options),
    }


@pytest.mark.parametrize("name", PROGRAMS)
def test_every_form_means_what_it_does_in_jax(name):
    function, *arguments = PROGRAMS[name]
    function = flattened(function)
    expected = function(*arguments)
    texts = texts_of(function.lower(*arguments))
    for text in texts.values():
        assert_same(interpret(text, arguments), expected)
    assert_same(sessile.compile(texts["short"]).run(arguments), expected)


@pytest.mark.parametrize("name", ["scatter", "sort", "swapping loop", "max pool", "random"])
def test_targets(name, target):
    function, *arguments = PROGRAMS[name]
    function = flattened(function)
    model = sessile.compile(function.lower(*arguments).as_text(), target)
    assert_same(model.run(arguments), function(*arguments))


@pytest.mark.parametrize("text", [SHORT, HLO])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r", " "])
def test_text_and_files_as_they_are_saved(text, ending, tmp_path):
    path = tmp_path / ("a {model}.MLIR" if text is SHORT else "modèle.hlo")
    path.write_bytes(("\ufeff" + text.replace("\n", ending)).encode())
    for source in (path, str(path), path.read_bytes().decode()):
        model = sessile.compile(source)
        assert (model.input_names, model.output_names) == (["x"], ["result0"])
        assert model.run({"x": X})[0].tolist() == [5, 50]


def test_open_shapes_of_an_export():
    def function(x):
        return jnp.concatenate([jax.nn.softmax(x, 0), x[1:] * jnp.arange(4)]).reshape(-1, 2)

    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 4"), np.float32)
    text = jax.export.export(jax.jit(function))(shape).mlir_module()
    model = sessile.compile(text)
    for x in (floats(1, 4), floats(7, 4)):
        assert_same(model.run([x]), [function(x)])
    assert_same(sessile.compile(text, shapes={"arg0": x.shape}).run([x]), [function(x)])
    with pytest.raises(sessile.Error, match="Input shapes do not match"):
        model.run([floats(0, 4)])


def test_programs_can_be_differentiated():
    with jax.enable_x64():
        x, u = floats(5).astype(float), floats(3).astype(float)
        arguments = [x, u, np.array([3, 9, 1])]
        text = jax.jit(lambda x, u, i: jnp.sin(x.at[i].set(u * u))).lower(*arguments).as_text()
    assert_matches_differences(sessile.compile(text), arguments, ["arg0", "arg1"])


def test_a_window_that_is_partly_out_of_range():
    numbers = jax.lax.ScatterDimensionNumbers((1,), (), (0,))
    arguments = [np.zeros(4, np.float32), np.array([[2]], np.int32)]
    lowered = jax.jit(lambda x, i: jax.lax.scatter(x, i, jnp.ones((1, 3)), numbers)).lower(
        *arguments
    )
    assert sessile.compile(lowered.as_text()).run(arguments)[0].tolist() == [0, 0, 1, 1]
    assert sessile.compile(lowered.as_text("hlo")).run(arguments)[0].tolist() == [0, 0, 0, 0]


def test_loops_do_not_copy_their_state_in_each_trip():
    def function(xs):
        stack = jax.lax.scan(lambda h, x: (h + x, h), xs[0], xs)[1]
        return jax.lax.fori_loop(1, 1000, lambda i, v: v.at[i].set(v[i - 1] * 2), stack)

    report = sessile.compile(jax.jit(function).lower(floats(1000, 8)).as_text()).report()
    # The one kernel that touches it all copies the result after the loops.
    assert sum(kernel["bytes"] >= 32000 for kernel in report["kernels"]) == 1


@pytest.mark.parametrize(
    ("text", "old", "new", "message"),
    [
        (SHORT, "%x, %x", "%x, %y", "line 5: 'y' is not defined"),
        (SHORT, "%1 =", "%0 =", "line 7: '0' is defined twice"),
        (SHORT, "%x, %x", "%x, %zero", r"line 5: multiply: expected the shape \[2, 3\]"),
        (SHORT, "%x, %x", "%x", "line 5: multiply: expected 2 operands, found 1"),
        (SHORT, "%x : tensor<2x3xf32>", "%x : tensor<2x4xf32>", r"line 5: .*float32\[2, 4\]"),
        (
            SHORT,
            "%x : tensor<2x3xf32>",
            "%x",
            "line 6: expected ':' and the types of the multiply on line 5",
        ),
        (SHORT, "multiply", "frobnicate", r"not supported: frobnicate \(line 5\)"),
        (SHORT, "[1]", "[2]", "line 6: reduce: dimensions names axis 2 of a tensor of rank 2"),
        (SHORT, "0.0", "zero", "line 4: expected an element of float32, found 'zero'"),
        (SHORT, "0.0", '"0x00"', r"line 4: expected 4 bytes for float32\[\], found 1"),
        (SHORT, "0.0> : tensor<f32", "[1, 2]> : tensor<3xf32", "line 4: expected 3 elements"),
        (SHORT, "xf32>) ->", "xcomplex<f16>>) ->", r"the type complex \(line 3\)"),
        (SHORT, "2x3", "9999999x9999999", "line 3: a tensor is above the limit"),
        (SHORT, "    return %1 : tensor<2xf32>\n", "", "line 8: expected a return, found '}'"),
        (
            SHORT,
            "return %1 : tensor<2xf32>",
            "return %0 : tensor<2x3xf32>",
            r"line 3: .* float32\[2\], but it is float32\[2, 3\]",
        ),
        (SHORT, "  }\n}", "", "line 8: expected '}', found the end of the text"),
        (HLO, "(x, x)", "(x, x", "line 12: expected ',' or '\\)', found 'ROOT'"),
        (HLO, "%plus\n", "minus\n", "line 12: the computation 'minus' is not defined"),
        (HLO, "%plus\n", "main\n", "line 12: 'main' calls itself"),
        (HLO, "parameter(1)", "parameter(2)", r"line 3: this computation lacks parameter\(1\)"),
        (HLO, "f32[] constant(0)", "f32[9] constant({...})", "line 10: .* left out"),
        (HLO, "f32[] constant(0)", "s8[] constant(300)", "line 10: .* of int8, found '300'"),
        (
            HLO,
            "multiply(x, x)",
            'custom-call(x), custom_call_target="own"',
            r"custom_call @own \(line 11\)",
        ),
        (
            HLO,
            "multiply(x, x)",
            "slice(x), slice={[0:2], [2:5]}",
            "line 11: slice: cannot take 2:5:1",
        ),
    ],
)
def test_faults_name_their_line_and_cause(text, old, new, message):
    assert old in text
    with pytest.raises(sessile.Error, match=message):
        sessile.compile(text.replace(old, new))


def test_limits():
    def calls(depth, count):
        line = "%{} = call @f{}(%x) : (tensor<f32>) -> tensor<f32>\n"
        return "".join(
            f"func.func @{f'f{level}' if level else 'main'}(%x: tensor<f32>) -> tensor<f32> {{\n"
            + "".join(line.format(each, level + 1) for each in range(count * (level < depth)))
            + "return %x : tensor<f32>\n}\n"
            for level in range(depth + 1)
        )

    assert sessile.compile(calls(150, 1)).run([np.float32(2)]) == [2]
    with pytest.raises(sessile.Error, match="nested deeper than the limit of 200"):
        sessile.compile(calls(5000, 1))
    with pytest.raises(sessile.Error, match="more than the limit of 1000000 instructions"):
        sessile.compile(calls(60, 2))
    with pytest.raises(sessile.Error, match="nested deeper than the limit of 200"):
        sessile.compile(HLO.replace("f32[] constant", "(" * 100000))


@pytest.mark.parametrize(
    "name", ["gather", "scatter", "grouped convolution", "max pool", "switch", "scan", "sort"]
)
def test_damaged_text_is_refused_or_runs(name):
    function, *arguments = PROGRAMS[name]
    choices = random.Random(0)
    refused = 0
    for text in texts_of(flattened(function).lower(*arguments)).values():
        digits = [place for place, sign in enumerate(text) if sign.isdigit()]
        for _ in range(60):
            place = choices.choice(digits if choices.random() < 0.7 else range(len(text)))
            damaged = (
                text[:place]
                + choices.choice(["", "0", "1", "2", "-1", "99", "?", ",", "}"])
                + text[place + 1 :]
            )
            try:
                _native.import_hlo(damaged.encode(), {}, False)
            except sessile.Error as error:
                assert "line " in str(error)
                refused += 1
    assert refused > 50


def test_the_docs_list_every_operation():
    page = (ROOT / "docs/hlo.md").read_text()
    names = [name.split("@")[-1] for name in _native.supported_hlo_operations()]
    assert [name for name in names if f"`{name}`" not in page] == []
