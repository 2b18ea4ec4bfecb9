"""Llama-style decoders with seeded weights, in the forms in which language models are published.

Quantised ones are spelled as ONNX Runtime's model builder spells them, and float32 ones as general
exporters do. Each has a twin in GGUF, of the same shape and precision, for llama.cpp.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

CONTEXT = 4096
BLOCK = 32


@dataclass(frozen=True)
class Shape:
    width: int
    hidden: int
    layers: int
    heads: int
    groups: int
    vocabulary: int
    bits: int

    @property
    def head(self) -> int:
        return self.width // self.heads


MODELS = {
    "small_f32": Shape(576, 1536, 30, 9, 3, 49152, bits=32),  # SmolLM2-135M
    "small_q4": Shape(576, 1536, 30, 9, 3, 49152, bits=4),
    "large_q4": Shape(2048, 8192, 8, 32, 8, 16000, bits=4),  # Half of Llama 3.2 1B's layers
}


class Writer:
    """Builds the ONNX graph, and collects the weights as GGUF stores them."""

    def __init__(self, shape: Shape) -> None:
        self.shape, self.random = shape, np.random.default_rng(0)
        self.twins: dict[str, Any] = {}
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[TensorProto] = []

    def constant(self, value: object) -> str:
        self.weights.append(numpy_helper.from_array(np.asarray(value), f"c{len(self.weights)}"))
        return self.weights[-1].name

    def op(
        self, kind: str, *inputs: object, outputs: list[str] | None = None, **attributes: Any
    ) -> str:
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        domain, _, kind = kind.rpartition(".")
        outputs = outputs or [f"t{len(self.nodes)}"]
        self.nodes.append(helper.make_node(kind, names, outputs, domain=domain, **attributes))
        return outputs[0]

    def norm(self, x: str, name: str) -> str:
        scale = self.random.uniform(0.5, 1.5, self.shape.width).astype(np.float32)
        self.twins[name] = scale
        return self.op("SimplifiedLayerNormalization", x, scale, axis=-1, epsilon=1e-5)

    def linear(self, x: str, name: str, depth: int, columns: int) -> str:
        bits = self.shape.bits
        if bits == 32:
            weight = self.random.standard_normal((columns, depth), np.float32) * depth**-0.5
            self.twins[name] = weight
            return self.op("MatMul", x, weight.T)
        codes = self.random.integers(1, 2**bits, (columns, depth // BLOCK, BLOCK), np.uint8)
        scales = self.random.uniform(1, 2, (*codes.shape[:2], 1)) / (2**bits * depth**0.5)
        scales = scales.astype(np.float16)
        if bits == 4:
            ours, theirs = (
                codes[..., ::2] | codes[..., 1::2] << 4,
                codes[..., :16] | codes[..., 16:] << 4,
            )
        else:
            ours, theirs = codes, codes ^ 128
        blocks = np.concatenate([scales.view(np.uint8), theirs], -1).reshape(columns, -1)
        self.twins[name] = blocks
        return self.op(
            "com.microsoft.MatMulNBits", x, ours, scales.astype(np.float32).ravel(),
            K=depth, N=columns, bits=bits, block_size=BLOCK, accuracy_level=4,
        )  # fmt: skip

    def positions(self) -> None:
        """What every layer's attention shares."""
        op, head = self.op, self.shape.head
        angles = np.arange(CONTEXT)[:, None] / 1e4 ** (np.arange(0, head, 2) / head)
        self.tables = [self.constant(f(angles).astype(np.float32)) for f in (np.cos, np.sin)]
        total = op("Gather", op("Shape", "attention_mask"), 1)
        if self.shape.bits < 32:
            last = op("Sub", op("ReduceSum", "attention_mask", [1], keepdims=0), 1)
            self.lengths = [op("Cast", x, to=TensorProto.INT32) for x in (last, total)]
            return
        new = op("Range", op("Gather", op("Shape", "past.0.key"), 2), total, 1)
        self.tables = [op("Tile", op("Gather", table, new), [1, 2]) for table in self.tables]
        earlier = op("LessOrEqual", op("Range", 0, total, 1), op("Unsqueeze", new, [1]))
        present = op("Unsqueeze", op("Cast", "attention_mask", to=TensorProto.BOOL), [1, 2])
        self.mask = op(
            "Where", op("And", earlier, present), np.float32(0), np.finfo(np.float32).min
        )

    def attention(self, q: str, k: str, v: str, layer: int) -> str:
        op, s = self.op, self.shape
        past, present = (
            [f"{time}.{layer}.{kind}" for kind in ("key", "value")] for time in ("past", "present")
        )
        if s.bits < 32:
            return op(
                "com.microsoft.GroupQueryAttention",
                q,
                k,
                v,
                *past,
                *self.lengths,
                *self.tables,
                outputs=[f"attended.{layer}", *present],
                num_heads=s.heads,
                kv_num_heads=s.groups,
                do_rotary=1,
            )

        def rotated(x: str) -> str:
            low, high = (op("Slice", x, [a], [a + s.head // 2], [3]) for a in (0, s.head // 2))
            turned = op("Concat", op("Neg", high), low, axis=3)
            return op("Add", op("Mul", x, self.tables[0]), op("Mul", turned, self.tables[1]))

        def grown(x: str, which: int) -> str:
            x = op("Concat", past[which], x, axis=2, outputs=[present[which]])
            x = op("Expand", op("Unsqueeze", x, [2]), [1, 1, s.heads // s.groups, 1, 1])
            return op("Reshape", x, [0, s.heads, -1, s.head])

        q, k, v = (
            op("Transpose", op("Reshape", x, [0, 0, -1, s.head]), perm=[0, 2, 1, 3])
            for x in (q, k, v)
        )
        scores = op("MatMul", rotated(q), op("Transpose", grown(rotated(k), 0), perm=[0, 1, 3, 2]))
        weights = op(
            "Softmax", op("Add", op("Mul", scores, np.float32(s.head**-0.5)), self.mask), axis=-1
        )
        return op(
            "Reshape",
            op("Transpose", op("MatMul", weights, grown(v, 1)), perm=[0, 2, 1, 3]),
            [0, 0, -1],
        )

    def model(self) -> onnx.ModelProto:
        op, s = self.op, self.shape
        table = self.random.standard_normal((s.vocabulary, s.width), np.float32).astype(np.float16)
        self.twins["token_embd"] = table
        x = op("Cast", op("Gather", table, "input_ids"), to=TensorProto.FLOAT)
        self.positions()
        for layer in range(s.layers):
            y = self.norm(x, f"blk.{layer}.attn_norm")
            widths = {"q": s.width, "k": s.groups * s.head, "v": s.groups * s.head}
            q, k, v = (
                self.linear(y, f"blk.{layer}.attn_{name}", s.width, n) for name, n in widths.items()
            )
            x = op(
                "Add",
                x,
                self.linear(
                    self.attention(q, k, v, layer), f"blk.{layer}.attn_output", s.width, s.width
                ),
            )
            y = self.norm(x, f"blk.{layer}.ffn_norm")
            gate, up = (
                self.linear(y, f"blk.{layer}.ffn_{name}", s.width, s.hidden)
                for name in ("gate", "up")
            )
            y = op("Mul", op("Mul", gate, op("Sigmoid", gate)), up)
            x = op("Add", x, self.linear(y, f"blk.{layer}.ffn_down", s.hidden, s.width))
        last = self.norm(op("Gather", x, -1, axis=1), "output_norm")
        op("Identity", self.linear(last, "output", s.width, s.vocabulary), outputs=["logits"])

        def caches(time: str) -> list[onnx.ValueInfoProto]:
            names = [
                f"{time}.{layer}.{kind}" for layer in range(s.layers) for kind in ("key", "value")
            ]
            return [
                port(name, TensorProto.FLOAT, ["batch", s.groups, time, s.head]) for name in names
            ]

        port = helper.make_tensor_value_info
        inputs = [port("input_ids", TensorProto.INT64, ["batch", "new"])]
        inputs += [port("attention_mask", TensorProto.INT64, ["batch", "total"]), *caches("past")]
        outputs = [port("logits", TensorProto.FLOAT, ["batch", s.vocabulary]), *caches("present")]
        graph = helper.make_graph(self.nodes, "decoder", inputs, outputs, self.weights)
        opsets = [helper.make_opsetid("", 18), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def write(shape: Shape, path: Path) -> None:
    import gguf

    twin = gguf.GGUFWriter(path.with_suffix(".gguf"), "llama")
    twin.add_context_length(CONTEXT)
    twin.add_embedding_length(shape.width)
    twin.add_feed_forward_length(shape.hidden)
    twin.add_block_count(shape.layers)
    twin.add_head_count(shape.heads)
    twin.add_head_count_kv(shape.groups)
    twin.add_layer_norm_rms_eps(1e-5)
    twin.add_vocab_size(shape.vocabulary)
    twin.add_tokenizer_model("no_vocab")
    writer = Writer(shape)
    model = writer.model()
    for name, array in writer.twins.items():
        kind = gguf.GGMLQuantizationType[f"Q{shape.bits}_0"] if array.dtype == np.uint8 else None
        twin.add_tensor(f"{name}.weight", array, raw_dtype=kind)
    twin.write_header_to_file()
    twin.write_kv_data_to_file()
    twin.write_tensors_to_file()
    twin.close()
    onnx.save(model, path, save_as_external_data=True, location=f"{path.name}.data")
