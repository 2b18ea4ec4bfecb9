"""ONNX Runtime's quantisers, with the settings that published models mostly have."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import onnx
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

Feeds = dict[str, Any]
Quantiser = Callable[[Path, Path, Feeds], None]


def static_int8(source: Path, target: Path, feeds: Feeds) -> None:
    batches = iter([feeds])
    reader = SimpleNamespace(get_next=lambda: next(batches, None))
    unsigned = quantization.QuantType.QUInt8
    quantization.quantize_static(source, target, reader, per_channel=True, activation_type=unsigned)


def dynamic_int8(source: Path, target: Path, feeds: Feeds) -> None:
    quantization.quantize_dynamic(source, target, op_types_to_quantize=["MatMul"])


def int4(source: Path, target: Path, feeds: Feeds) -> None:
    tool = MatMulNBitsQuantizer(str(source), block_size=32, is_symmetric=True, accuracy_level=4)
    tool.process()
    tool.model.save_model_to_file(str(target), use_external_data_format=True)


def apply(quantise: Quantiser, path: Path, feeds: Feeds) -> None:
    """Replaces the model. The exporter's annotations of shapes would trip the quantisers."""
    model = onnx.load(path)
    del model.graph.value_info[:]
    for each in (path, path.with_name(f"{path.name}.data")):
        each.unlink(missing_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, source := Path(folder, "float.onnx"))
        quantise(source, path, feeds)
