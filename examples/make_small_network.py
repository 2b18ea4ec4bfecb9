"""Writes small_network.onnx, an image classifier with seeded weights and an open batch size."""

from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper, parser

NETWORK = """
<ir_version: 10, opset_import: ["" : 21]>
small_network (float[batch, 3, 32, 32] image) => (float[batch, 10] probabilities) {
    stem = Conv <pads = [1, 1, 1, 1]> (image, stem_weights, stem_bias)
    active = Relu (stem)
    small = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (active)
    depthwise = Conv <pads = [1, 1, 1, 1], group = 16> (small, depthwise_weights)
    joined = Concat <axis = 1> (small, depthwise)
    mixed = Conv (joined, mixing_weights)
    rectified = Relu (mixed)
    pooled = GlobalAveragePool (rectified)
    features = Flatten (pooled)
    scores = Gemm <transB = 1> (features, class_weights)
    probabilities = Softmax (scores)
}
"""
WEIGHTS = {
    "stem_weights": (16, 3, 3, 3),
    "stem_bias": (16,),
    "depthwise_weights": (16, 1, 3, 3),
    "mixing_weights": (32, 32, 1, 1),
    "class_weights": (10, 32),
}


def make_network() -> onnx.ModelProto:
    model = parser.parse_model(NETWORK)
    random = np.random.default_rng(0)
    for name, shape in WEIGHTS.items():
        values = random.normal(scale=np.prod(shape[1:]) ** -0.5, size=shape)
        model.graph.initializer.append(numpy_helper.from_array(values.astype(np.float32), name))
    onnx.checker.check_model(model, full_check=True)
    return model


if __name__ == "__main__":
    onnx.save(make_network(), Path(__file__).with_name("small_network.onnx"))
