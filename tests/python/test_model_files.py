"""ONNX files as they are stored: external data, typed fields, and damage."""

import contextlib

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper

import sessile
from sessile._source import read_graph
from support import SMALL_NETWORK, assert_same, make_model

WEIGHTS = np.arange(300, dtype=np.float32)


def adder(weights=WEIGHTS):
    port = (weights.dtype, weights.shape)
    nodes = [helper.make_node("Add", ["x", "w"], ["y"])]
    return make_model(nodes, {"x": port}, {"y": port}, {"w": weights})


def save_with_external_data(path, **entries):
    model = adder()
    tensor = model.graph.initializer[0]
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(model.SerializeToString())
    return path


def check_adder(path):
    assert_same(sessile.compile(path).run([WEIGHTS]), [2 * WEIGHTS])


def test_external_data_as_onnx_saves_it(tmp_path):
    onnx.save(adder(), tmp_path / "model.onnx", save_as_external_data=True, location="data")
    assert (tmp_path / "data").exists()
    check_adder(tmp_path / "model.onnx")


def test_external_data_at_an_odd_offset_in_a_subfolder(tmp_path):
    (tmp_path / "weights").mkdir()
    (tmp_path / "weights/all").write_bytes(b"odd" + WEIGHTS.tobytes() + b"more")
    check_adder(save_with_external_data(tmp_path / "model.onnx", location="weights/all", offset=3))


def test_the_links_of_a_hugging_face_cache(tmp_path):
    save_with_external_data(tmp_path / "blobs/1234", location="model.onnx_data")
    (tmp_path / "blobs/5678").write_bytes(WEIGHTS.tobytes())
    snapshot = tmp_path / "snapshots/revision/onnx"
    snapshot.mkdir(parents=True)
    (snapshot / "model.onnx").symlink_to("../../../blobs/1234")
    (snapshot / "model.onnx_data").symlink_to("../../../blobs/5678")
    check_adder(snapshot / "model.onnx")


@pytest.mark.parametrize("location", ["../other", "{}/other", "a/../../other", "link", "up/other"])
def test_external_data_cannot_leave_the_folder(tmp_path, location):
    (tmp_path / "other").write_bytes(WEIGHTS.tobytes())
    path = save_with_external_data(tmp_path / "in/model.onnx", location=location.format(tmp_path))
    (tmp_path / "in/link").symlink_to("../other")
    (tmp_path / "in/up").symlink_to("..")
    with pytest.raises(sessile.Error, match="outside the model's folder"):
        sessile.compile(path)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "absent"}, 'tensor "w": cannot read its external data "absent"'),
        ({"location": "data", "offset": 4}, "cut off: expected 1200 bytes at offset 4"),
        ({"location": "data", "offset": -4}, "expected a number for the offset"),
        ({"location": "data", "length": 8}, "expected 1200 bytes of data, found 8"),
        ({}, "has no location"),
    ],
)
def test_faulty_external_data(tmp_path, entries, message):
    (tmp_path / "data").write_bytes(WEIGHTS.tobytes())
    with pytest.raises(sessile.Error, match=message):
        sessile.compile(save_with_external_data(tmp_path / "model.onnx", **entries))


def test_external_data_needs_a_path(tmp_path):
    path = save_with_external_data(tmp_path / "model.onnx", location="data")
    with pytest.raises(sessile.Error, match="only be found from a model's path"):
        sessile.compile(onnx.load(path, load_external_data=False))


@pytest.mark.parametrize("dtype", ["i1", "u2", "i4", "i8", "u8", "f2", "f8", ml_dtypes.bfloat16])
def test_elements_in_typed_fields(dtype):
    weights = np.array([-3, 0, 100]).astype(dtype)
    model = adder(weights)
    code = model.graph.initializer[0].data_type
    model.graph.initializer[0].CopyFrom(helper.make_tensor("w", code, [3], weights))
    assert not model.graph.initializer[0].raw_data
    assert_same(sessile.compile(model).run([np.zeros_like(weights)]), [weights], 0, 0)


@pytest.mark.parametrize("content", [b"", b"version https://git-lfs", b"PK\x03\x04", b"\xff" * 99])
def test_a_file_that_is_not_onnx(tmp_path, content):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(sessile.Error, match=r"model\.onnx: not an ONNX model"):
        sessile.compile(tmp_path / "model.onnx")


def test_a_file_cut_off_anywhere(tmp_path):
    whole = adder().SerializeToString()
    for length in range(len(whole)):
        (tmp_path / "model.onnx").write_bytes(whole[:length])
        with pytest.raises(sessile.Error, match="cut off"):
            sessile.compile(tmp_path / "model.onnx")


def test_damaged_bytes_are_imported_or_refused(tmp_path):
    rng = np.random.default_rng(0)
    whole = np.fromfile(SMALL_NETWORK, np.uint8)
    imported = 0
    for _ in range(1000):
        damaged = whole.copy()
        # The nodes are at the start of the file, and the inputs at its end.
        damaged[rng.integers(-200, 800, 2)] = rng.integers(0, 128, 2)
        damaged.tofile(tmp_path / "model.onnx")
        with contextlib.suppress(sessile.Error):
            read_graph(tmp_path / "model.onnx")
            imported += 1
    assert 0 < imported < 1000
