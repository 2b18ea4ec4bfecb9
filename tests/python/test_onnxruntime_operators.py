"""ONNX Runtime's own operators, and ONNX's that its suite covers thinly, against that runtime."""

import numpy as np
import onnx
import pytest
from onnx import helper

import sessile
from support import assert_same, make_model, run_onnxruntime

RANDOM = np.random.default_rng(0)
BATCH, LENGTH, PAST, HEADS, SIZE = 2, 5, 3, 4, 16
WIDTH = HEADS * SIZE


def normal(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def int32(*values):
    return np.array(values, np.int32)


def bytes_of(*shape):
    return RANDOM.integers(0, 256, shape, np.uint8)


def tokens(length=LENGTH, width=WIDTH):
    return normal(BATCH, length, width)


def heads(length, count=HEADS):
    return normal(BATCH, count, length, SIZE)


def case(operator, inputs, outputs="y", **attributes):
    """None is an input that is left out, and a dash such an output."""
    return pytest.param(operator, inputs, outputs, attributes, id=operator)


def attention(*more, outputs="y", widths=3 * WIDTH, **attributes):
    inputs = [tokens(), normal(WIDTH, widths) / 8, normal(widths), *more]
    return case("ms.Attention", inputs, outputs, num_heads=HEADS, **attributes)


def multi_head(*inputs, outputs="y", **attributes):
    return case("ms.MultiHeadAttention", inputs, outputs, num_heads=HEADS, **attributes)


def grouped(length, past, lengths, total, *more, is_packed=False, **attributes):
    new = [tokens(length), tokens(length, 2 * SIZE), tokens(length, 2 * SIZE)]
    new = [np.concatenate(new, 2), None, None] if is_packed else new
    cache = [heads(past, 2), heads(past, 2)] if past else [None, None]
    inputs = [*new, *cache, int32(*lengths) - 1, np.array(total, np.int32), *more]
    return case(
        "ms.GroupQueryAttention", inputs, "y k v", num_heads=HEADS, kv_num_heads=2, **attributes
    )


def packed(bits, *more, depth=80):
    inputs = [tokens(width=depth), bytes_of(6, 3, 32 * bits // 8), normal(6, 3) / 30, *more]
    return case("ms.MatMulNBits", inputs, K=depth, N=6, bits=bits, block_size=32)


def fused_convolution(*more, **attributes):
    inputs = [normal(1, 3, 5, 5), normal(4, 3, 3, 3), normal(4), *more]
    return case("ms.FusedConv", inputs, **attributes)


ANGLES = np.cos(normal(16, SIZE // 2)), np.sin(normal(16, SIZE // 2))
FLAGS = int32([1, 1, 1, 0, 0], [0, 1, 1, 1, 1])
POSITIONS = RANDOM.integers(0, 16, (BATCH, LENGTH))
CORNERS = np.sort(RANDOM.random((2, 40, 2, 2), np.float32) * 9, 2).reshape(2, 40, 4)
CASES = [
    attention(),
    attention(int32(3, 5), scale=0.1),
    attention(int32(4, 5, 1, 0)),
    attention(FLAGS, None, normal(1, HEADS, LENGTH, LENGTH)),
    attention(None, normal(2, BATCH, HEADS, PAST, SIZE), outputs="y present", unidirectional=1),
    attention(widths=2 * WIDTH + 32, qkv_hidden_sizes=[WIDTH, WIDTH, 32]),
    multi_head(tokens(), tokens(7), tokens(7, 32), normal(2 * WIDTH + 32)),
    multi_head(tokens(), tokens(), tokens(), None, FLAGS, normal(BATCH, 1, LENGTH, LENGTH)),
    multi_head(tokens(), heads(7), heads(7), normal(3 * WIDTH)),
    multi_head(tokens(), tokens(), tokens(), None, int32(2, 5), unidirectional=1),
    multi_head(
        *(tokens() for _ in "qkv"),
        None,
        None,
        None,
        heads(PAST),
        heads(PAST),
        outputs="y k v",
        unidirectional=1,
    ),
    grouped(LENGTH, 0, (5, 5), 5),
    grouped(LENGTH, 0, (5, 5), 5, *ANGLES, do_rotary=1, is_packed=True, softcap=2.0),
    grouped(1, 6, (7, 7), 7, *ANGLES, do_rotary=1, rotary_interleaved=1),
    grouped(1, 9, (4, 7), 7, local_window_size=3),
    grouped(1, 6, (7, 7), 7, smooth_softmax=1),
    grouped(1, 6, (7, 7), 7, None, None, None, normal(BATCH, 1, 1, 7), normal(HEADS)),
    case("ms.RotaryEmbedding", [tokens(), POSITIONS, *ANGLES]),
    case("ms.RotaryEmbedding", [heads(LENGTH), np.array([4]), *ANGLES], interleaved=1),
    case(
        "ms.RotaryEmbedding", [tokens(), POSITIONS, *ANGLES], num_heads=2, rotary_embedding_dim=SIZE
    ),
    case(
        "ms.SkipLayerNormalization",
        [tokens(), tokens(), *normal(3, WIDTH)],
        "y - - sum",
        epsilon=0.1,
    ),
    case("ms.SkipLayerNormalization", [tokens(), normal(LENGTH, WIDTH), normal(WIDTH)]),
    case(
        "ms.SkipSimplifiedLayerNormalization", [tokens(), tokens(), *normal(2, WIDTH)], "y - - sum"
    ),
    case("SimplifiedLayerNormalization", [tokens(), normal(WIDTH)], epsilon=0.1),
    case(
        "ms.EmbedLayerNormalization",
        [
            POSITIONS.astype(np.int32),
            FLAGS,
            *normal(3, 16, 8),
            *normal(2, 8),
            np.sort(FLAGS)[:, ::-1].copy(),
        ],
        "y lengths",
    ),
    case("ms.BiasGelu", [tokens(), normal(WIDTH)]),
    case("ms.FastGelu", [tokens(), normal(WIDTH)]),
    fused_convolution(activation="Relu"),
    fused_convolution(normal(1, 4, 3, 3), activation="Clip", activation_params=[-1.0, 2.0]),
    fused_convolution(activation="LeakyRelu", activation_params=[0.3]),
    fused_convolution(activation="HardSigmoid", activation_params=[0.3, 0.4]),
    case(
        "ms.FusedGemm",
        [normal(3, 8), normal(5, 8), normal(5)],
        transB=1,
        alpha=0.5,
        activation="LeakyRelu",
        activation_alpha=0.2,
    ),
    case("ms.FusedMatMul", [heads(5), heads(7)], transB=1, alpha=0.25),
    case(
        "ms.FusedMatMul",
        [normal(6, 2, 3, 5), normal(6, 2, 3, 4)],
        transA=1,
        transBatchA=1,
        transBatchB=1,
    ),
    case("ms.Gelu", [tokens()]),
    case("ms.QuickGelu", [tokens()]),
    packed(4),
    packed(4, bytes_of(6, 2), None, normal(6)),
    packed(4, normal(6, 3), depth=96),
    packed(8, bytes_of(6, 3)),
    packed(2),
    case(
        "NonMaxSuppression",
        [CORNERS, normal(2, 3, 40), np.array([9]), np.float32([0.2]), np.float32([-0.5])],
    ),
    case("Unique", [RANDOM.integers(0, 30, 200)], "y first groups counts", sorted=0),
    case("Unique", [RANDOM.integers(0, 2, (3, 40))], "y first groups counts", axis=1),
    case(
        "RoiAlign",
        [normal(2, 3, 8, 8), CORNERS[0], np.arange(40) % 2],
        output_height=2,
        output_width=3,
    ),
    case("Det", [normal(3, 5, 5)]),
    case("DFT", [normal(2, 12, 2), np.array(16)], inverse=1),
    case("STFT", [normal(2, 64, 1), np.array(4), normal(16)]),
    case("STFT", [normal(2, 64), np.array(4), normal(16)]),
]


def run_both(operator, inputs, outputs, attributes):
    names = ["" if value is None else f"x{position}" for position, value in enumerate(inputs)]
    feeds = {name: value for name, value in zip(names, inputs, strict=True) if name}
    results = [name.strip("-") for name in outputs.split()]
    domain = "com.microsoft" if operator.startswith("ms.") else ""
    node = helper.make_node(
        operator.removeprefix("ms."), names, results, domain=domain, **attributes
    )
    model = make_model([node], {name: (x.dtype, x.shape) for name, x in feeds.items()}, {})
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in results if name)
    return sessile.compile(model).run(feeds), run_onnxruntime(model, feeds)


@pytest.mark.parametrize(("operator", "inputs", "outputs", "attributes"), CASES)
def test_operator(operator, inputs, outputs, attributes):
    actual, expected = run_both(operator, inputs, outputs, attributes)
    if operator == "ms.GroupQueryAttention":
        # A cache means nothing past each row's length.
        for cache in (*actual[1:], *expected[1:]):
            for row, last in enumerate(inputs[5]):
                cache[row, :, last + 1 :] = 0
    assert_same(actual, expected, 1e-4, 3e-5)


@pytest.mark.parametrize("shape", [(), (BATCH, LENGTH + 1)])
def test_an_embedding_refuses_a_mask_that_does_not_fit_its_tokens(shape):
    inputs = [FLAGS, FLAGS, *normal(3, 16, 8), *normal(2, 8), np.ones(shape, np.int32)]
    with pytest.raises(sessile.Error, match="the mask"):
        run_both("ms.EmbedLayerNormalization", inputs, "y lengths", {})
