"""Weights that stay in their own width, on seeded random encodings."""

import jax
import ml_dtypes
import numpy as np
import pytest
from onnx import helper, numpy_helper

import sessile
from sessile import _native
from support import compile_variant, interpret, make_model, parse_model, relative_error

VARIANTS = _native.runnable_cpu_variants()


def with_nodes(nodes, depth, weights):
    ports = {"x": (np.float32, ["rows", depth])}, {"y": (np.float32, None)}
    model = make_model(nodes, *ports, weights)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model


def matmul_nbits(random, depth, columns, bits, block, level, zeros):
    blocks = -(-depth // block)
    weights = {
        "codes": random.integers(0, 256, (columns, blocks, block * bits // 8), np.uint8),
        "scales": random.normal(size=columns * blocks).astype(np.float32),
    }
    if zeros == "packed":
        weights["zeros"] = random.integers(0, 256, columns * -(-blocks * bits // 8), np.uint8)
    elif zeros == "float":
        weights["zeros"] = random.uniform(0, 2**bits, columns * blocks).astype(np.float32)
    sizes = {"K": depth, "N": columns, "bits": bits, "block_size": block, "accuracy_level": level}
    node = helper.make_node("MatMulNBits", ["x", *weights], ["y"], domain="com.microsoft", **sizes)
    return with_nodes([node], depth, weights)


def dequantized(random, depth, columns, dtype, block):
    """A block of zero has a scale for each column."""
    limits, shape = ml_dtypes.iinfo(dtype), (-(-depth // block), columns) if block else (columns,)
    weights = {
        "codes": random.integers(limits.min, limits.max + 1, (depth, columns)).astype(dtype),
        "scales": random.normal(size=shape).astype(np.float32),
        "zeros": random.integers(limits.min, limits.max + 1, shape).astype(dtype),
    }
    layout = {"axis": 0, "block_size": block} if block else {"axis": 1}
    nodes = [
        helper.make_node("DequantizeLinear", list(weights), ["w"], **layout),
        helper.make_node("MatMul", ["x", "w"], ["y"]),
    ]
    return with_nodes(nodes, depth, weights)


def check(model, depth, random, seed, rounds):
    compiled = compile_variant(model, VARIANTS[seed % len(VARIANTS)])
    for rows in (1, 2, 13, 50):
        x = random.normal(size=(rows, depth)).astype(np.float32)
        if rounds:
            # Whole numbers with 127 in every block are rounded to themselves.
            x = np.round(20 * x)
            x[:, ::16] = 127
        assert relative_error(compiled.run([x])[0], interpret(model, [x])[0]) < 2e-6, rows


@pytest.mark.parametrize("seed", range(36))
def test_random_matmul_nbits_agrees_with_the_interpreter(seed):
    random = np.random.default_rng(seed)
    depth = int(random.choice([17, 64, 96, 101, 200, 256, 576]))
    columns, block = int(random.integers(1, 90)), int(random.choice([16, 32, 64, 128]))
    bits, level = int(random.choice([2, 4, 4, 8])), int(random.choice([0, 4]))
    zeros = random.choice(["none", "packed", "float"])
    model = matmul_nbits(random, depth, columns, bits, block, level, zeros)
    check(model, depth, random, seed, level == 4)


@pytest.mark.parametrize("seed", range(16))
def test_random_dequantized_weights_agree_with_the_interpreter(seed):
    random = np.random.default_rng(seed)
    depth, columns = int(random.choice([9, 48, 75, 128])), int(random.integers(2, 70))
    dtype = [np.int8, np.uint8, ml_dtypes.int4, ml_dtypes.uint4][seed % 4]
    model = dequantized(random, depth, columns, dtype, int(random.choice([0, 8, 20, 32])))
    check(model, depth, random, seed, rounds=False)


@pytest.mark.parametrize("variant", range(len(VARIANTS)))
def test_the_largest_codes_and_activations_do_not_saturate(variant):
    model = matmul_nbits(np.random.default_rng(0), 128, 20, 8, 32, 4, "none")
    model.graph.initializer[0].raw_data = b"\xff" * (128 * 20)
    x = np.full((3, 128), 127, np.float32) * np.float32([[1], [-1], [1]])
    actual = compile_variant(model, VARIANTS[variant]).run([x])[0]
    assert relative_error(actual, interpret(model, [x])[0]) < 1e-6


@pytest.mark.parametrize("block", [0, 32])
@pytest.mark.parametrize(
    "name", ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float4_e2m1fn"]
)
def test_small_floats_are_decoded_in_registers(name, block):
    random, dtype = np.random.default_rng(0), getattr(ml_dtypes, name)
    shape = (256 // block, 64) if block else (64,)
    weights = {
        "codes": (2 * random.normal(size=(256, 64)) ** 3).clip(-200, 200).astype(dtype),
        "scales": random.normal(size=shape).astype(np.float32),
    }
    layout = {"axis": 0, "block_size": block} if block else {"axis": 1}
    nodes = [
        helper.make_node("DequantizeLinear", list(weights), ["w"], **layout),
        helper.make_node("MatMul", ["x", "w"], ["y"]),
    ]
    model = sessile.compile(with_nodes(nodes, 256, weights))
    assert model.report()["weight_bytes"] < 1.3 * 256 * 64 * ml_dtypes.finfo(dtype).bits / 8
    real = weights["codes"].astype(np.float64) * (
        np.repeat(weights["scales"], block, 0) if block else weights["scales"]
    )
    for rows in (1, 30):
        x = random.normal(size=(rows, 256)).astype(np.float32)
        assert relative_error(model.run([x])[0], x @ real) < 1e-6


def test_weights_that_jax_unpacks_keep_their_width():
    random = np.random.default_rng(0)
    packed = random.integers(0, 256, (4, 32, 64), np.uint8)
    scales = random.normal(size=(4, 1, 64)).astype(np.float32)

    def linear(x, numpy=jax.numpy):
        pairs = numpy.asarray(packed)[:, :, None] >> numpy.array([[0], [4]], np.uint8) & 15
        return x @ ((pairs.reshape(4, 64, 64).astype(np.float32) - 8) * scales).reshape(256, 64)

    x = random.normal(size=(5, 256)).astype(np.float32)
    model = sessile.compile(jax.jit(linear).lower(x).as_text())
    assert model.report()["weight_bytes"] < 1.2 * packed.nbytes
    assert relative_error(model.run([x])[0], linear(x.astype(np.float64), np)) < 1e-6


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_weights_keep_their_width(bits):
    random = np.random.default_rng(0)
    model = sessile.compile(matmul_nbits(random, 1024, 256, bits, 128, 0, "packed"))
    assert model.report()["weight_bytes"] < 1.2 * 1024 * 256 * bits / 8


def test_rounded_activations_are_close_and_keep_what_is_not_finite_to_its_row():
    random = np.random.default_rng(0)
    model = matmul_nbits(random, 256, 40, 4, 32, 4, "none")
    x = random.normal(size=(6, 256)).astype(np.float32)
    x[0], x[1], x[2] = 0, 1e-20 * x[1], 1e20 * x[2]
    x[4, 7], x[5, 200] = np.nan, np.inf
    (actual,), (expected,) = sessile.compile(model).run([x]), interpret(model, [x])
    assert not actual[0].any()
    assert all(relative_error(actual[row], expected[row]) < 1e-2 for row in (1, 2, 3))
    assert not np.isfinite(actual[4:]).any()


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(("depth", "columns"), [(200, 96), (33, 50), (64, 9)])
def test_bf16_rounds_only_when_asked(variant, depth, columns):
    source = parse_model(
        f"float[n, {depth}] x", "y", "r = Neg(x) y = MatMul(r, w)", w=(depth, columns)
    )
    weight = numpy_helper.to_array(source.graph.initializer[0])
    exact, narrow = (compile_variant(source, variant, bf16=flag) for flag in (False, True))
    for rows in (1, 29):
        x = np.random.default_rng(1).normal(size=(rows, depth)).astype(np.float32)
        assert relative_error(exact.run([x])[0], -x @ weight.astype(np.float64)) < 1e-6
        left, right = (each.astype(ml_dtypes.bfloat16).astype(np.float64) for each in (-x, weight))
        actual = narrow.run([x])[0]
        assert min(relative_error(actual, each @ right) for each in (left, -x)) < 1e-6
    assert narrow.report()["weight_bytes"] < 0.7 * exact.report()["weight_bytes"]


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_one_row_decodes_in_registers(bits):
    model = sessile.compile(matmul_nbits(np.random.default_rng(0), 256, 64, bits, 32, 0, "none"))
    model.run([np.ones((1, 256), np.float32)])
    (kernel,) = model.report()["kernels"]
    assert "rows < 2" in kernel["reason"]


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_a_table_of_embeddings_is_dequantised_after_the_lookup(dtype):
    random = np.random.default_rng(0)
    weights = {
        "codes": random.integers(0, 127, (1000, 64)).astype(dtype),
        "scales": random.normal(size=1000).astype(np.float32),
        "zeros": random.integers(0, 127, 1000).astype(dtype),
    }
    nodes = [
        helper.make_node("DequantizeLinear", list(weights), ["table"], axis=0),
        helper.make_node("Gather", ["table", "x"], ["y"]),
    ]
    source = make_model(nodes, {"x": (np.int64, ["n"])}, {"y": (np.float32, None)}, weights)
    model, x = sessile.compile(source), np.array([999, 0, -3, 0])
    np.testing.assert_array_equal(model.run([x])[0], interpret(source, [x])[0])
    assert model.report()["weight_bytes"] < 1.2 * 1000 * 64


@pytest.mark.parametrize("level", [0, 4])
def test_weights_keep_their_width_beside_float16(level):
    source = matmul_nbits(np.random.default_rng(0), 512, 64, 4, 32, level, "packed")
    scales = source.graph.initializer[1]
    scales.CopyFrom(
        numpy_helper.from_array(numpy_helper.to_array(scales).astype(np.float16), "scales")
    )
    for port in (*source.graph.input, *source.graph.output):
        port.type.tensor_type.elem_type = scales.data_type
    model = sessile.compile(source)
    assert model.report()["weight_bytes"] < 1.25 * 512 * 64 / 2
    for rows in (1, 20):
        x = np.random.default_rng(1).normal(size=(rows, 512)).astype(np.float16)
        assert relative_error(model.run([x])[0], interpret(source, [x])[0]) < (
            1e-2 if level else 1e-3
        )
