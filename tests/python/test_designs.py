"""The compiler on accelerators that are unlike the ones that ship."""

import functools
import itertools
import random

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from onnx.helper import make_node

import accelerator_models
import designs
import sessile
from sessile.isa import Accelerator, programs
from sessile.isa.accelerators import gemmini
from support import assert_same, interpret, make_model


def floats(*shape, scale=1.0):
    return (scale * np.random.default_rng(shape).standard_normal(shape)).astype(np.float32)


def integers(*shape):
    return np.random.default_rng(shape).integers(-128, 128, shape).astype(np.int8)


def without_engines(unit):
    for instruction in unit._parts["instructions"]:
        instruction["engine"] = "default"
    return unit


@functools.cache
def rich():
    return designs.matrix_vector(designs.RICH)


def offload(function, unit, *inputs, is_whole=True):
    text = jax.jit(function).lower(*inputs).as_text()
    model = sessile.compile(text, target=unit)
    assert_same(model.run(list(inputs)), interpret(text, list(inputs)), 1e-4, 1e-4)
    assert not is_whole or model.report()["host_ops"] == []
    return model


def counts(model):
    return model.report()["accelerator"]


def normalised(x):
    centred = x - x.mean(-1, keepdims=True)
    return centred * jax.lax.rsqrt((centred * centred).mean(-1, keepdims=True) + 1e-5)


def test_transformer_layers_stay_on_the_accelerator():
    text, inputs = accelerator_models.transformer(2, width=64)
    model = sessile.compile(text, target=rich())
    assert_same(model.run(inputs), interpret(text, inputs), 1e-4, 1e-4)
    assert model.report()["host_ops"] == []


def test_fusion_never_costs_more_than_separate_layers():
    def cost(depth):
        def layers(x, w):
            for _ in range(depth):
                x = jnp.tanh(x @ w) + x
            return x

        return counts(offload(layers, unit, floats(64, 64), floats(64, 64, scale=0.1)))["cost"]

    unit = without_engines(designs.matrix_vector(designs.RICH))
    one = cost(1)
    assert cost(2) < 2 * one
    assert cost(13) < 13 * one


def test_the_best_code_so_far_stands_when_the_budget_ends():
    def cost(budget):
        unit = without_engines(designs.matrix_vector(designs.RICH))
        unit.search_budget = budget
        inputs = floats(64, 64), floats(64, 64, scale=0.1)
        return counts(offload(lambda x, w: jnp.tanh(jnp.tanh(x @ w) @ w), unit, *inputs))["cost"]

    assert cost(300) > cost(200_000)


UNITS = {
    "rich": rich(),
    "small": designs.matrix_vector(designs.RICH, array=8, lanes=32, rows=96),
    "partitioned": designs.partitioned(),
    "flags": designs.partitioned(free_first=True, flags=True, fused_sum=True),
}


@pytest.mark.parametrize("name", UNITS)
@pytest.mark.parametrize("seed", range(8))
def test_random_layers(name, seed):
    choice = random.Random(seed)
    sizes = [choice.choice([choice.randint(2, 150), 32, 64, 96]) for _ in range(4)]
    inputs = [floats(*sizes[:2])]
    for pair in itertools.pairwise(sizes[1:]):
        inputs += [floats(*pair, scale=0.1), floats(pair[1])]
    steps = [
        jnp.tanh,
        jax.nn.softmax,
        normalised,
        lambda x: jnp.maximum(x, 0) * 1.5,
        lambda x: x - x.max(1, keepdims=True),
        lambda x: x * jax.lax.logistic(x),
    ]
    first, second = choice.choices(steps, k=2)
    ending = choice.choice([lambda x: x, lambda x: x.sum(1), lambda x: jnp.concatenate([x, x * x])])

    def layers(x, a, b, c, d):
        return ending(second(first(x @ a + b) @ c + d))

    offload(layers, UNITS[name], *inputs)


def convolution(x, w, stride=1, padding=0):
    layouts = "NHWC", "HWIO", "NHWC"
    return jax.lax.conv_general_dilated(
        x, w, (stride, stride), [(padding, padding)] * 2, dimension_numbers=layouts
    )


CONVOLVER = designs.convolver()


@pytest.mark.parametrize(
    ("side", "window", "stride", "padding"),
    [(10, 3, 1, 0), (9, 3, 2, 1), (8, 5, 1, 2), (7, 1, 2, 0)],
)
def test_a_convolution_keeps_its_window(side, window, stride, padding):
    inputs = floats(1, side, side, 8), floats(window, window, 8, 16)
    model = offload(
        functools.partial(convolution, stride=stride, padding=padding), CONVOLVER, *inputs
    )
    assert f"r={window}" in programs(model)[0].assembly


def test_a_convolutional_block_with_pooling():
    def block(x, w, bias):
        y = jnp.maximum(convolution(x, w) + bias, 0)
        return jax.lax.reduce_window(y, -np.inf, jax.lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")

    model = offload(block, CONVOLVER, floats(1, 14, 14, 40), floats(3, 3, 40, 8), floats(8))
    assert counts(model)["calls"]["max_pool"] > 0


def test_tiles_are_made_by_reordering_on_chip():
    product = functools.partial(jnp.matmul, preferred_element_type=np.int32)
    model = offload(
        product, without_engines(designs.reordering()), integers(64, 32), integers(32, 32)
    )
    assert counts(model)["calls"]["load"] == 2
    assert counts(model)["calls"]["store_sums"] == 1


def test_the_parts_of_a_short_tile_lie_closer():
    product = functools.partial(jnp.matmul, preferred_element_type=np.int32)
    offload(product, designs.reordering(), integers(69, 64), integers(64, 32))


@pytest.mark.parametrize("depth", [128, 107])
def test_one_transfer_brings_tiles_that_lie_side_by_side(depth):
    model = offload(
        jnp.matmul, without_engines(designs.matrix_vector()), floats(64, depth), floats(depth, 128)
    )
    assert counts(model)["calls"]["load"] == 6


@pytest.mark.parametrize(
    "function", [jnp.subtract, jnp.minimum, lambda a, b: -a + b, lambda a, b: jnp.abs(a) * b]
)
@pytest.mark.filterwarnings("ignore:invalid value")
def test_exact_identities_replace_missing_operations(function):
    a, b = floats(2, 20, 70)
    a[0, :4], b[0, :4] = [np.inf, -np.inf, np.nan, 1], [np.inf, 1, 1, np.nan]
    model = offload(function, designs.matrix_vector(), a, b)
    np.testing.assert_array_equal(model.run([a, b])[0], function(a, b))


def test_sums_are_products_with_ones():
    offload(lambda a: a.astype(np.int32).sum(1), gemmini(), integers(20, 37))


def test_bodies_of_loops_and_branches_are_offloaded():
    def steps(h, w, flag):
        def body(h, _):
            h = jax.lax.cond(flag, lambda: h @ w, lambda: h + h)
            return h, h

        return jax.lax.scan(body, h, None, length=5)

    for flag, name in ((True, "matmul"), (False, "vadd")):
        inputs = floats(16, 16), floats(16, 16, scale=0.2), np.array(flag)
        calls = counts(offload(steps, rich(), *inputs, is_whole=False))["calls"]
        assert calls[name] >= 5
        assert flag or calls["matmul"] == 0


@pytest.mark.parametrize(
    "join",
    [
        lambda a, b: jnp.concatenate([a + b, a * b, a], 1),
        lambda a, b: jnp.pad(a + b, ((1, 2), (3, 0)), constant_values=7),
        lambda a, b: jnp.tanh(jnp.concatenate([a + b, a * b])),
    ],
)
def test_joins_are_strided_stores(join):
    model = offload(join, rich(), *floats(2, 40, 50))
    assert model.report()["copies"] == []
    inputs = list(floats(2, 40, 50) + 1)
    assert_same(model.run(inputs), [np.asarray(join(*inputs))], 1e-5, 1e-5)


def scalars(lines):
    return f"ENTRY main {{ a = f32[] parameter(0)\n{lines} }}"


def test_a_reciprocal_divides_only_if_allowed():
    unit, (a, b) = designs.matrix_vector(), floats(2, 20, 30)
    (entry,) = offload(jnp.divide, unit, a, b, is_whole=False).report()["host_ops"]
    assert entry["reason"].startswith("no sequence")
    second = "b = f32[] parameter(1)\n"
    unit.allow_approximation(
        scalars(second + "c = f32[] divide(a, b)"),
        scalars(
            second + "one = f32[] constant(1)\nr = f32[] divide(one, b)\nc = f32[] multiply(a, r)"
        ),
    )
    np.testing.assert_array_equal(offload(jnp.divide, unit, a, b).run([a, b])[0], a * (1 / b))


def test_an_inexact_instruction_is_used_only_if_allowed():
    tile = "f32[`@c.m`,`@c.n`]"
    unit, x = designs.matrix_vector(()), floats(20, 30)
    pad = [["pad", [f"@a.{name}", 0], ["@c.m", "@c.n"]] for name in ("x", "to")]
    rough = unit.add_instruction("rough_exponential", ["m", "n"], ["x", "to"], cost=1)
    rough.set_inputs(pad[:1])
    rough.set_outputs(pad[1:])
    start = f"ENTRY main {{ x = {tile} parameter(0)\n"
    rough.add_semantics(f"{start}whole = {tile} floor(x)\ny = {tile} exponential(whole) }}")
    assert offload(jnp.exp, unit, x, is_whole=False).report()["host_ops"]
    rough.allow_as(f"{start}y = {tile} exponential(x) }}")
    model = sessile.compile(jax.jit(jnp.exp).lower(x).as_text(), target=unit)
    assert_same(model.run([x]), [np.exp(np.floor(x))], 1e-6, 0)


@pytest.mark.parametrize(
    ("approximate", "message"),
    [
        ("b = f32[] parameter(1)\nc = f32[] add(a, b)", "same parameters"),
        ("b = f32[2] broadcast(a), dimensions={}", "only elementwise"),
    ],
)
def test_a_bad_approximation_is_refused(approximate, message):
    unit = designs.matrix_vector()
    unit.allow_approximation(scalars("b = f32[] tanh(a)"), scalars(approximate))
    with pytest.raises(sessile.Error, match=message):
        unit.generate_backend()


def narrow_unit(left, right, sums):
    """Products of 16 by 16 tiles. Main memory holds two 4-bit codes in a byte."""
    unit = Accelerator("Narrow")
    for name, element in (("left", left), ("right", right), ("sums", sums)):
        unit.add_data_model(name, [256], [16], element)
        width = {"s4": 8, "u4": 8, "s32": 64, "f32": 64}.get(element, 16)
        ports = [["d0", ["@a.address"], [16, width], ["@a.stride", 1]], [name, ["@a.row"], [16]]]
        source, target = ports[::-1] if name == "sums" else ports
        move = unit.add_instruction(f"move_{name}", [], ["address", "stride", "row"], width)
        move.set_inputs([source])
        move.set_outputs([target])
        move.add_semantics(f"ENTRY main {{ x = {element}[16,16] parameter(0) }}")
    factors = f"""a = {left}[16,16] parameter(0)
        b = {right}[16,16] parameter(1)
        c = {sums}[16,16] dot(a, b), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}"""
    onto = f"\nd = {sums}[16,16] parameter(2)\ne = {sums}[16,16] add(d, c)"
    regions = [[name, [f"@a.{name}"], [16]] for name in ("left", "right", "sums")]
    for name, rest in (("multiply", ""), ("multiply_add", onto)):
        product = unit.add_instruction(name, [], ["left", "right", "sums"], 16)
        product.set_inputs(regions if rest else regions[:2])
        product.set_outputs(regions[2:])
        product.add_semantics(f"ENTRY main {{ {factors}{rest} }}")
    return unit


def codes(dtype, *shape):
    return np.random.default_rng(shape).integers(-8, 8, shape).astype(dtype)


@pytest.mark.parametrize(
    ("types", "dtypes"),
    [
        ("f8e4m3fn f8e4m3fn f32", (ml_dtypes.float8_e4m3fn,) * 2),
        ("f8e5m2 f8e4m3fn f32", (ml_dtypes.float8_e5m2, ml_dtypes.float8_e4m3fn)),
        ("s8 s4 s32", (np.int8, ml_dtypes.int4)),
        ("s4 s4 s32", (ml_dtypes.int4,) * 2),
    ],
)
@pytest.mark.parametrize("sizes", [(32, 48, 32), (5, 21, 19)])
def test_products_of_narrow_types(types, dtypes, sizes):
    inputs = [codes(dtypes[0], *sizes[:2]), codes(dtypes[1], *sizes[1:])]
    model = sessile.compile(accelerator_models.product(*sizes, types), narrow_unit(*types.split()))
    expected = inputs[0].astype(np.float64) @ inputs[1].astype(np.float64)
    np.testing.assert_array_equal(model.run(inputs)[0], expected)
    assert counts(model)["calls"]["multiply"] > 0


@pytest.mark.parametrize(
    ("types", "left", "right", "block"),
    [
        ("f8e4m3fn f8e4m3fn f32", ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e4m3fn, 0),
        ("s8 s4 s32", np.int8, ml_dtypes.int4, 0),
        ("s8 s4 s32", np.int8, ml_dtypes.int4, 32),
    ],
)
def test_quantised_weights_stay_in_their_codes(types, left, right, block):
    weights, x = codes(right, 64, 32), floats(16, 64)
    scales = np.abs(floats(64 // block, 32) if block else floats(32)) + 0.5
    placing = {"axis": 0, "block_size": block} if block else {"axis": 1}
    nodes = [
        make_node("QuantizeLinear", ["x", "step", "zero"], ["q"]),
        make_node("DequantizeLinear", ["q", "step", "zero"], ["a"]),
        make_node("DequantizeLinear", ["w", "scales"], ["b"], **placing),
        make_node("MatMul", ["a", "b"], ["y"]),
    ]
    constants = {
        "w": weights,
        "scales": scales,
        "step": np.float32(0.05),
        "zero": np.zeros((), left),
    }
    source = make_model(nodes, {"x": ("f4", x.shape)}, {"y": ("f4", (16, 32))}, constants)
    model = sessile.compile(source, narrow_unit(*types.split()))
    assert_same(model.run([x]), interpret(source, [x]), 1e-4, 1e-4)
    assert counts(model)["calls"]["multiply"] > 0
    held = sum(each.value.nbytes for each in programs(model)[0].inputs if each.value is not None)
    assert held == weights.size // (2 if "s4" in types else 1)
