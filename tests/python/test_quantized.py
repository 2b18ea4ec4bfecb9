"""Quantised products, against the interpreter, on every CPU variant and on accelerators."""

import os
import re
from pathlib import Path

import numpy as np
import onnx.parser
import pytest

import sessile
from sessile import _native
from sessile.isa.accelerators import gemmini, vnni
from support import assert_same, compile_variant, interpret, make_model

BYTES = [np.uint8, np.int8]
ACCELERATORS = [gemmini(), vnni()]
SEEDS = int(os.environ.get("SESSILE_TEST_QUANTIZED_SEEDS", "20"))


class Program:
    """Gathers the nodes and the seeded tensors of a model."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.nodes, self.feeds, self.inputs, self.weights = [], {}, {}, {}

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def integers(self, element, *shape):
        """Half are at the ends of the range, where a sum that saturates would show."""
        limits = np.iinfo(element)
        values = self.random.integers(limits.min, limits.max, shape, endpoint=True)
        ends = self.random.choice([limits.min, limits.max], shape)
        return np.where(self.random.random(shape) < 0.5, values, ends).astype(element)

    def constant(self, value):
        name = f"c{len(self.weights)}"
        self.weights[name] = np.asarray(value)
        return name

    def feed(self, value, is_open=False):
        name = f"x{len(self.feeds)}"
        self.feeds[name] = value
        self.inputs[name] = (value.dtype, ["n", *value.shape[1:]] if is_open else value.shape)
        return name

    def node(self, operator, *operands):
        name = f"t{len(self.nodes)}"
        self.nodes.append(f"{name} = {operator}({', '.join(operands)})")
        return name

    def zero_point(self, element):
        value = self.pick(self.integers(element), self.integers(element), np.zeros((), element))
        return self.pick(self.constant, self.constant, self.feed)(value)

    def weights_and_zero(self, columns, *shape):
        element = self.pick(np.int8, np.int8, np.int8, np.uint8)
        middle = np.array(0 if element == np.int8 else 128, element)
        zero = self.pick(middle, middle, np.full(columns, middle), self.integers(element, columns))
        return self.constant(self.integers(element, *shape)), self.constant(zero)

    def check(self, outputs):
        """Returns the plan of each variant."""
        graph = onnx.parser.parse_graph(f"main () => () {{ {' '.join(self.nodes)} }}")
        model = make_model(graph.node, self.inputs, {}, self.weights)
        for name in outputs:
            model.graph.output.add().name = name
        expected, plans = interpret(model, self.feeds), {}
        for variant in _native.runnable_cpu_variants():
            texts = {}
            compiled = compile_variant(model, variant, threads=2, observer=texts.__setitem__)
            for actual, wanted in zip(compiled.run(self.feeds), expected, strict=True):
                # A dequantised convolution that is not narrowed may go through Winograd's.
                assert_same([actual], [wanted], rtol=0, atol=5e-6 * np.abs(wanted).max(initial=0))
            plans[variant] = texts["plan"]
        for unit in ACCELERATORS:
            offloaded = sessile.compile(model, target=unit)
            for actual, wanted in zip(offloaded.run(self.feeds), expected, strict=True):
                assert_same([actual], [wanted], rtol=0, atol=5e-6 * np.abs(wanted).max(initial=0))
        return plans


def product(program, spelling, x, zero, weights, weights_zero, attributes=None):
    """A convolution if it has attributes."""
    name = "MatMul" if attributes is None else "Conv"
    attributes = attributes or ""
    scale = program.constant(np.float32(0.5))
    if spelling == "integer":
        return program.node(f"{name}Integer{attributes}", x, weights, zero, weights_zero)
    scales = program.constant(np.full(program.weights[weights_zero].shape, 0.25, np.float32))
    if spelling == "linear":
        result = program.constant(np.float32(1024)), program.constant(np.uint8(120))
        operands = x, scale, zero, weights, scales, weights_zero, *result
        return program.node(f"QLinear{name}{attributes}", *operands)
    axis = 0 if name == "Conv" else -1
    left = program.node("DequantizeLinear", x, scale, zero)
    right = program.node(f"DequantizeLinear<axis = {axis}>", weights, scales, weights_zero)
    return program.node(name + attributes, left, right)


def random_layer(program, x, zero, depth, is_image):
    columns = program.pick(1, 3, 8, 16, 20, 33, 64, 100)
    attributes, shape = None, (depth, columns)
    if is_image:
        taps, pad, stride = program.pick(1, 3), program.pick(1, 1, 2), program.pick(1, 1, 2)
        groups = program.pick(1, 1, 2) if depth % 2 == columns % 2 == 0 else 1
        pads = [pad if taps > 1 else 0] * 4
        attributes = f"<pads = {pads}, strides = {[stride] * 2}, group = {groups}>"
        shape = columns, depth // groups, taps, taps
    spelling = program.pick("integer", "linear", "linear", "dequantised")
    weights = program.weights_and_zero(columns, *shape)
    return product(program, spelling, x, zero, *weights, attributes), spelling, columns


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_program(seed):
    program = Program(seed)
    element, is_image = program.pick(*BYTES), program.pick(False, True)
    depth = program.pick(4, 8, 12, 32, 64, 6, 7)
    rows = (program.pick(1, 2), 7, 9) if is_image else program.pick((1,), (29,), (3, 50))
    x = program.feed(program.integers(element, *rows, depth), program.pick(False, True))
    if is_image:
        x = program.node("Transpose<perm = [0, 3, 1, 2]>", x)
    zero, outputs = program.zero_point(element), []
    for _ in range(program.pick(1, 2, 3)):
        y, spelling, columns = random_layer(program, x, zero, depth, is_image)
        if spelling == "linear" and program.pick(False, True, True):
            x, zero, depth, last = y, program.zero_point(np.uint8), columns, [y]
        else:
            outputs.append(y)
            last = []
    program.check(outputs + last)


@pytest.mark.parametrize("element", BYTES)
@pytest.mark.parametrize(("depth", "columns"), [(4, 9), (132, 70), (4100, 33), (130, 20)])
def test_bytes_are_multiplied_where_the_cpu_can(element, depth, columns):
    program = Program(0)
    x, zero = program.feed(program.integers(element, 29, depth)), program.zero_point(element)
    weights = program.constant(program.integers(np.int8, depth, columns))
    plans = program.check([program.node("MatMulInteger", x, weights, zero)])
    flags = Path("/proc/cpuinfo").read_text().split()
    for variant, plan in plans.items():
        has_bytes = {"avx512": "avx512_vnni", "avx2": "avx_vnni"}.get(variant) in flags
        assert ("int16" not in plan) == (has_bytes and depth % 4 == 0)
        assert "prepared int8" in plan


@pytest.mark.parametrize("seed", range(12))
def test_a_network_stays_in_bytes_between_its_layers(seed):
    """The scales are powers of two, so that no order of arithmetic rounds otherwise."""
    program = Program(seed)
    element, channels = program.pick(*BYTES), program.pick(16, 24, 40)

    def requantised(real, scale):
        parameters = (
            program.constant(np.float32(scale)),
            program.constant(program.integers(element) // 2),
        )
        return program.node(
            "DequantizeLinear", program.node("QuantizeLinear", real, *parameters), *parameters
        )

    def convolved(x, attributes, *shape):
        codes = program.constant(program.integers(np.int8, channels, *shape))
        scales = program.constant(np.float32(2.0 ** program.random.integers(-9, -6, channels)))
        bias = program.constant(np.float32(program.random.integers(-9, 9, channels)))
        weights = program.node("DequantizeLinear<axis = 0>", codes, scales)
        return requantised(program.node(f"Conv{attributes}", x, weights, bias), 4)

    image = 50 * program.random.standard_normal((2, 9, 11, channels), np.float32)
    x = program.node("Transpose<perm = [0, 3, 1, 2]>", program.feed(image, seed % 2 == 1))
    first = convolved(requantised(x, 1), "", channels, 1, 1)
    padded = "pads = [1, 1, 1, 1]"
    pooled = requantised(program.node(f"MaxPool<kernel_shape = [3, 3], {padded}>", first), 4)
    second = convolved(pooled, f"<group = {channels}, {padded}>", 1, 3, 3)
    total = requantised(
        program.node("Add", convolved(second, f"<{padded}>", channels, 3, 3), first), 8
    )
    outputs = [convolved(total, "", channels, 1, 1), program.node("GlobalAveragePool", total)]
    for plan in program.check(outputs).values():
        images = re.findall(r"(?:workspace|local) (\w+)\[.*9, 11, ", plan)
        assert images
        assert set(images) <= {"uint8", "int8", "int16"}


def test_zero_point_that_is_computed_in_the_run():
    program = Program(0)
    x = program.feed(program.random.standard_normal((5, 11, 48), np.float32), is_open=True)
    program.nodes.append(f"q, scale, zero = DynamicQuantizeLinear({x})")
    weights = [program.constant(program.integers(np.int8, 48, columns)) for columns in (40, 7)]
    program.check([program.node("MatMulInteger", "q", each, "zero") for each in weights])


def test_zero_point_for_each_row():
    program = Program(0)
    x, zero = (program.feed(program.integers(np.uint8, *shape)) for shape in [(9, 16), (9,)])
    weights = program.constant(program.integers(np.int8, 16, 20))
    program.check([program.node("MatMulInteger", x, weights, zero)])


@pytest.mark.parametrize("shape", [(3, 5, 200), (2, 0, 200), (1, 1, 200)])
def test_range_of_a_tensor_with_open_dimensions(shape):
    program = Program(0)
    x = program.feed(program.random.standard_normal(shape, np.float32))
    program.inputs[x] = (np.float32, ["batch", "length", shape[-1]])
    program.nodes.append(f"q, scale, zero = DynamicQuantizeLinear({x})")
    for plan in program.check(["q", "scale", "zero"]).values():
        assert "float32[batch, length]" in plan


@pytest.mark.parametrize("depth", [2, 4])
def test_padding_fills_a_row_of_one_word(depth):
    program = Program(0)
    x = program.feed(program.integers(np.uint8, 1, 7, 9, depth))
    x = program.node("Transpose<perm = [0, 3, 1, 2]>", x)
    weights = program.constant(program.integers(np.int8, 33, depth, 1, 2))
    zero = program.constant(np.uint8(200))
    program.check([program.node("ConvInteger<pads = [1, 1, 1, 1]>", x, weights, zero)])
