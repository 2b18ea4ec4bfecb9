"""What a process keeps resident, measured in a fresh one."""

import json
import subprocess
import sys
from itertools import pairwise

import numpy as np
import onnx
from onnx.helper import make_node

from support import make_model

SCRIPT = """
import json, re, sys, numpy, sessile

def resident():
    status = open("/proc/self/status").read()
    return {key: 1024 * int(size) for key, size in re.findall(r"(\\w+):\\s+(\\d+) kB", status)}

before = resident()
(y,) = sessile.compile(sys.argv[1], threads=2).run([numpy.ones((4, 1024), "float32")])
print(json.dumps([before, resident(), y.min().item(), y.max().item()]))
"""


def test_weights_are_resident_once_and_the_compiler_leaves(tmp_path):
    # The largest weight is used last, when a second copy would come on top of all the others.
    widths = [1024, 4096, 2048, 4096, 2048, 8192]
    weights, nodes = {}, []
    for layer, shape in enumerate(pairwise(widths)):
        weights[f"w{layer}"] = np.full(shape, 1 / shape[0], np.float32)
        nodes.append(make_node("MatMul", [f"x{layer}", f"w{layer}"], [f"x{layer + 1}"]))
    model = make_model(
        nodes, {"x0": ("float32", [4, 1024])}, {"x5": ("float32", [4, 8192])}, weights
    )
    onnx.save(model, path := tmp_path / "model.onnx")
    output = subprocess.check_output([sys.executable, "-c", SCRIPT, path])
    path.unlink()
    before, after, *extremes = json.loads(output)
    assert extremes == [1, 1]
    weight_bytes = sum(weight.nbytes for weight in weights.values())
    assert after["VmHWM"] - before["VmRSS"] < weight_bytes + (48 << 20)
    assert after["RssFile"] - before["RssFile"] < 16 << 20
