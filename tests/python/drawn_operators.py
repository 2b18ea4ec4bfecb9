"""Nodes of ONNX Runtime's own operators, with drawn sizes, attributes and optional inputs."""

import random
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper


class Input(NamedTuple):
    array: np.ndarray
    axes: tuple = ()
    """Sizes, and the names of those that may be open."""


class Draw:
    def __init__(self, operator, seed):
        self.operator, self.random = operator, random.Random(f"{operator} {seed}")
        self.numbers = np.random.default_rng(self.random.getrandbits(32))
        self.sizes = {
            "batch": self.pick(1, 2, 3),
            "length": self.pick(1, 1, 2, 5),
            "past": self.pick(1, 3),
            "keys": self.pick(1, 4, 6),
        }
        self.attributes, self.outputs = {}, ["y"]
        self.inputs = [
            each if each is None or isinstance(each, Input) else Input(np.asarray(each))
            for each in OPERATORS[operator](self)
        ]

    def pick(self, *choices):
        return self.random.choice(choices)

    def maybe(self, value):
        return self.pick(value, None)

    def set(self, **choices):
        """Each is a tuple of values, where None leaves the attribute out."""
        drawn = {name: self.pick(*values) for name, values in choices.items()}
        self.attributes |= {name: value for name, value in drawn.items() if value is not None}
        return next(iter(drawn.values()))

    def shape(self, axes):
        return [self.sizes.get(axis, axis) for axis in axes]

    def normal(self, *axes, scale=1.0):
        return Input(np.asarray(scale * self.numbers.normal(size=self.shape(axes)), "f"), axes)

    def whole(self, low, high, *axes, dtype=np.int32):
        return Input(np.asarray(self.numbers.integers(low, high, self.shape(axes)), dtype), axes)

    def scales(self, *axes):
        return np.asarray(self.numbers.uniform(0.02, 0.06, self.shape(axes)), "f")

    def steps(self, dtype, *axes, bound=128):
        middle = 128 if dtype == np.uint8 else 0
        return self.whole(middle - bound, middle + bound, *axes, dtype=dtype)

    def parameters(self, dtype, *axes):
        return [self.scales(*axes), self.steps(dtype, *axes, bound=9).array]

    def quantized(self, dtype, *axes):
        return [self.steps(dtype, *axes), *self.parameters(dtype)]

    def byte(self):
        return self.pick(np.uint8, np.int8)

    def model(self, is_open):
        """With its feeds. What has no named axis is a constant."""
        names = ["" if each is None else f"x{k}" for k, each in enumerate(self.inputs)]
        ports, weights, feeds = [], [], {}
        for name, (array, axes) in (
            pair for pair in zip(names, self.inputs, strict=True) if pair[0]
        ):
            if not any(isinstance(axis, str) for axis in axes):
                weights.append(numpy_helper.from_array(array, name))
                continue
            code, feeds[name] = helper.np_dtype_to_tensor_dtype(array.dtype), array
            ports.append(
                helper.make_tensor_value_info(name, code, axes if is_open else array.shape)
            )
        node = helper.make_node(
            self.operator, names, self.outputs, domain="com.microsoft", **self.attributes
        )
        results = [onnx.ValueInfoProto(name=name) for name in self.outputs if name]
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        graph = helper.make_graph([node], "drawn", ports, results, weights)
        return helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds


def key_mask(d, total):
    count = d.sizes[total]
    flags = d.whole(0, 2, *d.pick(("batch", total), ("batch", "length", total)))
    flags.array[..., 0] = 1
    d.sizes["twice"] = 2 * d.sizes["batch"]
    ends = d.whole(1, count + 1, "batch")
    both = Input(np.concatenate([ends.array, ends.array // 2]), ("twice",))
    return d.pick(None, None, flags, flags, ends, both)


def attention_settings(d):
    d.set(unidirectional=(None, 1), scale=(None, 0.0, 0.3), mask_filter_value=(None, -3.0))
    return d.set(num_heads=(1, 2, 3))


def score_bias(d, heads, total):
    return d.maybe(d.normal(d.pick("batch", 1), d.pick(heads, 1), "length", total))


def attention(d, is_quantized=False):
    heads, has_past = attention_settings(d), d.pick(False, True)
    d.sizes["total"] = d.sizes["length"] + has_past * d.sizes["past"]
    past = d.normal(2, "batch", heads, "past", 4) if has_past else None
    d.outputs += ["present"] * has_past
    widths = [4 * heads] * 2 + [(4 if has_past or is_quantized else d.pick(4, 6)) * heads]
    bias, mask = d.normal(sum(widths)), key_mask(d, "total")
    if is_quantized:
        dtype, columns = d.byte(), d.pick((), (sum(widths),))
        x, scale, zero = d.quantized(np.uint8, "batch", "length", 8)
        w, (scales, zeros) = d.steps(dtype, 8, sum(widths), bound=60), d.parameters(dtype, *columns)
        return [x, w, bias, scale / 4, scales / 4, mask, d.maybe(zero), d.maybe(zeros), past]
    d.set(qkv_hidden_sizes=(widths, widths if widths[2] != widths[0] else None))
    extra = None if has_past else score_bias(d, heads, "total")
    return [
        d.normal("batch", "length", 8),
        d.normal(8, sum(widths), scale=0.4),
        bias,
        mask,
        past,
        extra,
    ]


def multi_head_attention(d):
    heads, has_past = attention_settings(d), d.pick(False, True)
    keys, size = d.pick("length", "keys"), 4 if has_past else d.pick(4, 6)
    d.sizes["total"] = d.sizes[keys] + has_past * d.sizes["past"]
    parts = [d.normal("batch", keys, heads * each) for each in (4, size)]
    if not has_past and d.pick(False, False, True):
        parts = [d.normal("batch", heads, keys, each) for each in (4, size)]
    past = [d.normal("batch", heads, "past", 4) for _ in range(2 * has_past)]
    d.outputs += ["k", "v"] * has_past
    extras = [d.maybe(d.normal(heads * (8 + size))), key_mask(d, "total")]
    return [
        d.normal("batch", "length", 4 * heads),
        *parts,
        *extras,
        score_bias(d, heads, "total"),
        *past,
    ]


def angles(d, width):
    turns = d.normal(16, width).array
    return [np.cos(turns), np.sin(turns)]


def group_query_attention(d):
    shared = d.set(kv_num_heads=(1, 2))
    heads = d.set(num_heads=(shared, 2 * shared))
    d.set(scale=(None, 0.2), softcap=(None, 1.5), local_window_size=(None, -1, 0, 1, 3))
    d.set(smooth_softmax=(None, None, 0, 1), rotary_interleaved=(None, 1))
    is_prompt = d.pick(False, True)
    if not is_prompt and d.sizes["length"] > 1:
        d.sizes["batch"] = 1
    total = d.sizes["total"] = d.sizes["length"] + (not is_prompt) * d.sizes["past"]
    d.sizes["cache"] = d.pick(total - d.sizes["length"], total + 2)
    parts = [d.normal("batch", "length", 16 * each) for each in (heads, shared, shared)]
    packed = [d.normal("batch", "length", 16 * (heads + 2 * shared)), None, None]
    cache = [d.normal("batch", shared, "cache", 16) if d.sizes["cache"] else None for _ in "kv"]
    lengths = Input(np.full(d.sizes["batch"], total - 1, np.int32), ("batch",))
    if d.sizes["length"] == 1:
        lengths.array[1:] = d.numbers.integers(0, total, d.sizes["batch"] - 1)
    rotation = [None] * 3
    if d.set(do_rotary=(None, 1)):
        rotation = [*angles(d, 8), d.maybe(d.whole(0, 16, "batch", "length", dtype=np.int64))]
    d.outputs += ["k", "v"]
    extras = [score_bias(d, heads, "total"), d.pick(None, None, d.normal(heads))]
    return [*d.pick(parts, packed), *cache, lengths, np.int32(total), *rotation, *extras]


def rotary_embedding(d):
    d.set(interleaved=(None, 1))
    width = d.set(rotary_embedding_dim=(None, 4, 8))
    d.set(num_heads=(2, 2 if width else None))
    x = d.pick(d.normal("batch", "length", 16), d.normal("batch", 2, "length", 8))
    positions = d.pick(d.whole(0, 16, "batch", "length", dtype=np.int64), np.int64([3]))
    return [x, positions, *angles(d, (width or 8) // 2)]


def skip_normalization(d, is_simplified=False):
    d.set(epsilon=(None, 0.1))
    d.outputs += d.pick([], ["", "", "total"])
    skip = d.normal(*d.pick(("batch", "length"), (1, "length"), ("length",)), 6)
    extras = [d.maybe(d.normal(6)) for _ in range(2 - is_simplified)]
    return [d.normal("batch", "length", 6), skip, d.normal(6), *extras]


def embedding(d, is_quantized=False):
    d.set(epsilon=(None, 0.1))
    d.outputs += ["lengths"]
    segments, mask = d.maybe(d.whole(0, 2, "batch", "length")), d.whole(0, 2, "batch", "length")
    tokens = [d.whole(0, 9, "batch", "length"), segments]
    shapes = [(9, 6), (7, 6), segments and (2, 6), (6,), (6,)]
    if is_quantized:
        tables = [d.quantized(np.uint8, *shape) if shape else [None] * 3 for shape in shapes]
        steps, scales, zeros = zip(*tables, strict=True)
        return [*tokens, *steps, d.maybe(mask), *scales, *zeros]
    d.set(mask_index_type=(None, 1))
    d.outputs += d.pick([], ["total"])
    positions = d.maybe(d.whole(0, 7, d.pick("batch", 1), "length"))
    return [*tokens, *(shape and d.normal(*shape) for shape in shapes), d.maybe(mask), positions]


def fused_convolution(d):
    name = d.set(activation=("Relu", "Tanh", "Sigmoid", "LeakyRelu", "Clip", "HardSigmoid"))
    numbers = {"LeakyRelu": [0.3], "Clip": [-0.5, 0.7], "HardSigmoid": [0.3, 0.4]}.get(name)
    d.set(activation_params=(numbers,), pads=([1, 1, 1, 1],))
    groups = d.set(group=(1, 2))
    extras = [d.maybe(d.normal(4)), d.maybe(d.normal("batch", 4, "keys", 3))]
    return [d.normal("batch", 2 * groups, "keys", 3), d.normal(4, 2, 3, 3, scale=0.3), *extras]


def fused_gemm(d):
    name = d.set(activation=("Relu", "Tanh", "LeakyRelu", "Elu", "HardSigmoid", "Softplus"))
    d.set(activation_alpha=(0.3 if name in ("LeakyRelu", "Elu", "HardSigmoid") else None,))
    d.set(activation_beta=(0.4 if name == "HardSigmoid" else None,))
    d.set(alpha=(None, 0.5), beta=(None, 2.0))
    left = ("length", 4)[:: -1 if d.set(transA=(None, 1)) else 1]
    right = (4, 3)[:: -1 if d.set(transB=(None, 1)) else 1]
    return [d.normal(*left), d.normal(*right), d.maybe(d.normal(*d.pick((3,), ("length", 1))))]


def fused_product(d):
    d.set(alpha=(None, 0.5))

    def operand(letter, *matrix):
        rows, columns = matrix[:: -1 if d.set(**{f"trans{letter}": (None, 1)}) else 1]
        moves = d.set(**{f"transBatch{letter}": (None, 1)})
        return d.normal(*((rows, "batch", 2) if moves else ("batch", 2, rows)), columns)

    return [operand("A", "length", 4), operand("B", 4, "keys")]


def integer_product(d):
    left, right, columns = d.byte(), d.byte(), d.pick((), (1,), (5,), (1, 5))
    d.sizes["length"] = d.pick(1, 5)
    scales, zeros = d.parameters(right, *columns)
    axes = d.pick((), (1,), (5,), ("length", 1))
    # With both, ONNX Runtime scales the bias too, which the graph that it fused does not.
    bias = None if axes[:1] in ((5,), ("length",)) else d.maybe(d.normal(5))
    matrices = [d.steps(left, "batch", "length", 8), d.steps(right, 8, 5, bound=60)]
    zero = d.maybe(d.parameters(left)[1])
    return [*matrices, d.scales(*axes), scales, zero, d.maybe(zeros), bias]


def dynamic_product(d):
    dtype = d.byte()
    scales, zeros = d.parameters(dtype, *d.pick((), (1,), (5,)))
    x, w = d.normal("batch", "length", 8), d.steps(dtype, 8, 5, bound=60)
    return [x, w, scales, d.maybe(zeros), d.maybe(d.normal(5))]


def quantized_gemm(d):
    left, right = d.pick((np.uint8, np.uint8), (np.uint8, np.int8), (np.int8, np.int8))
    d.set(alpha=(None, 0.5))
    rows = ("length", 4)[:: -1 if d.set(transA=(None, 1)) else 1]
    w = d.steps(right, *(4, 3)[:: -1 if d.set(transB=(None, 1)) else 1], bound=60)
    bias = d.maybe(d.whole(-999, 999, *d.pick((3,), (1,), ("length", 3), ("length", 1))))
    result = d.pick([], d.parameters(left))
    return [*d.quantized(left, *rows), w, *d.parameters(right, *d.pick((), (3,))), bias, *result]


def packed_product(d):
    bits, block, depth = d.set(bits=(2, 4, 4, 8)), d.set(block_size=(16, 32)), d.set(K=(16, 40, 96))
    d.set(N=(3,), accuracy_level=(None, 1))
    blocks = -(-depth // block)
    zeros = d.whole(0, 256, 3, -(-blocks * bits // 8), dtype=np.uint8)
    zeros = d.pick(None, zeros, d.whole(0, 4, 3, blocks, dtype=np.float32))
    codes = d.whole(0, 256, 3, blocks, block * bits // 8, dtype=np.uint8)
    x = d.normal("batch", "length", depth)
    return [x, codes, d.scales(3, blocks), zeros, None, d.maybe(d.normal(3))]


def packed_gather(d):
    bits, block, width = d.set(bits=(4, 8)), d.set(block_size=(16, 32)), d.pick(32, 48, 96)
    d.set(quantize_axis=(None, 1, -1))
    blocks = -(-width // block)
    zeros = d.maybe(d.whole(0, 256, 5, -(-blocks * bits // 8), dtype=np.uint8))
    rows = d.whole(-5, 5, "batch", "length", dtype=d.pick(np.int32, np.int64))
    return [d.whole(0, 256, 5, width * bits // 8, dtype=np.uint8), rows, d.scales(5, blocks), zeros]


def between_quantizers(*shapes, **choices):
    def draw(d):
        if choices:
            d.set(**choices)
        dtype = d.byte()
        operands = [each for axes in shapes for each in d.quantized(dtype, *axes)]
        return [*operands, *d.parameters(dtype)]

    return draw


def quantized_concatenation(d):
    d.set(axis=(1, -2))
    dtype = d.byte()
    parts = [each for axis in ("length", "keys") for each in d.quantized(dtype, "batch", axis, 3)]
    return [*d.parameters(dtype), *parts]


def quantized_softmax(d):
    d.set(axis=(None, 1, 2), opset=(12, 13))
    dtype = d.byte()
    return [*d.quantized(dtype, "batch", 3, 4), np.float32(1 / 256), dtype(np.iinfo(dtype).min)]


def quantizer(d, is_reverse=False):
    dtype = d.pick(np.uint8, np.int8, np.int16)
    axis = d.set(axis=(None, 1, -1))
    x = d.steps(dtype, "batch", 3, 4) if is_reverse else d.normal("batch", 3, 4)
    return [x, *d.parameters(dtype, *d.pick((), (4 if axis == -1 else 3,)))]


def activation(has_bias, **choices):
    def draw(d):
        if choices:
            d.set(**choices)
        return [d.normal("batch", "length", 6, scale=3), d.pick(*has_bias) and d.normal(6)]

    return lambda d: [each for each in draw(d) if each]


IMAGE, ROWS = ("batch", 4, 5, 4), ("batch", "length", 5)
OPERATORS = {
    "Attention": attention,
    "BiasGelu": activation([True]),
    "DequantizeLinear": lambda d: quantizer(d, True),
    "DynamicQuantizeMatMul": dynamic_product,
    "EmbedLayerNormalization": embedding,
    "FastGelu": activation([False, True]),
    "FusedConv": fused_convolution,
    "FusedGemm": fused_gemm,
    "FusedMatMul": fused_product,
    "GatherBlockQuantized": packed_gather,
    "Gelu": activation([False]),
    "GroupQueryAttention": group_query_attention,
    "MatMulIntegerToFloat": integer_product,
    "MatMulNBits": packed_product,
    "MultiHeadAttention": multi_head_attention,
    "QAttention": lambda d: attention(d, True),
    "QEmbedLayerNormalization": lambda d: embedding(d, True),
    "QGemm": quantized_gemm,
    "QLinearAdd": between_quantizers(ROWS, ("length", 1)),
    "QLinearAveragePool": between_quantizers(
        IMAGE,
        kernel_shape=([2, 2], [3, 2]),
        strides=(None, [2, 1]),
        pads=(None, [1, 1, 0, 1]),
        count_include_pad=(None, 1),
        ceil_mode=(None, 1),
        channels_last=(None, 1),
    ),
    "QLinearConcat": quantized_concatenation,
    "QLinearGlobalAveragePool": between_quantizers(IMAGE, channels_last=(None, 1)),
    "QLinearLeakyRelu": between_quantizers(ROWS, alpha=(None, 0.3)),
    "QLinearMul": between_quantizers(ROWS, (5,)),
    "QLinearSigmoid": between_quantizers(ROWS),
    "QLinearSoftmax": quantized_softmax,
    "QLinearWhere": lambda d: [
        d.whole(0, 2, *ROWS, dtype=bool),
        *between_quantizers(ROWS, (5,))(d),
    ],
    "QuantizeLinear": quantizer,
    "QuickGelu": activation([False], alpha=(None, 0.7, -1.0)),
    "RotaryEmbedding": rotary_embedding,
    "SkipLayerNormalization": skip_normalization,
    "SkipSimplifiedLayerNormalization": lambda d: skip_normalization(d, True),
}
