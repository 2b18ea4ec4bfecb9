"""Tuning: its knobs, its workers and its records. Nothing here depends on what is faster."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest

import sessile
from random_tile import seeds
from sessile._cli import main
from sessile._files import records_path
from sessile._model import compile_graph
from sessile._recipe import Recipe
from sessile._signature import Signature
from sessile._source import read_graph, read_model
from sessile._tune import records, tuner
from sessile._tune.measurement import Bench
from sessile._tune.worker import LocalWorker
from support import ROOT, assert_same, parse_model, relative_error
from test_tile import PRODUCT, normal

DENSE = parse_model("float[70, 90] x", "y", "y = MatMul(x, w)", w=(90, 100))
KEY = "float32 70x100 add over 90"
MODELS = {
    "convolutions": parse_model(
        "float[2, 33, 13, 14] x",
        "y",
        """a = Conv <pads = [1, 1, 1, 1]> (x, u); b = Relu(a); c = Concat <axis = 1> (b, x)
        d = Conv(c, v); e = Conv <group = 40> (d, w); y = MaxPool <kernel_shape = [2, 2]> (e)""",
        u=(35, 33, 3, 3),
        v=(40, 68, 1, 1),
        w=(40, 1, 3, 3),
    ),
    "attention": parse_model(
        "float[3, 50, 24] q, float[3, 170, 24] k, float[3, 170, 40] v",
        "y",
        """t = Transpose <perm = [0, 2, 1]> (k); s = MatMul(q, t); p = Softmax(s)
        o = MatMul(p, v); y = MatMul(o, w)""",
        w=(40, 19),
    ),
    "open": parse_model(
        "float[rows, 300] x, float[300, width] w",
        "y z",
        "h = MatMul(x, w); y = Tanh(h); z = ReduceMax(y, [0])",
    ),
}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SESSILE_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture
def dense(tmp_path):
    onnx.save(DENSE, tmp_path / "dense.onnx")
    return tmp_path / "dense.onnx"


def dense_job():
    graph, source = read_model(DENSE)
    return tuner.make_job(Recipe(source), Signature(graph), {"target": "cpu"}, [normal(70, 90)])


def stored():
    return json.loads(Path(records_path()).read_text())["records"]


def store(*entries, version=1):
    Path(records_path()).parent.mkdir(parents=True, exist_ok=True)
    Path(records_path()).write_text(json.dumps({"version": version, "records": entries}))


def pin(settings, **more):
    job = dense_job()
    device = tuner.describe_device("cpu", job.options["threads"])
    return {
        "kernel": job.kernel,
        "device": device,
        "pinned": True,
        "schedules": {KEY: settings},
        **more,
    }


def settings_of(model):
    return model.report()["kernels"][-1]["schedules"][KEY]


def children_of(pid):
    tasks = Path(f"/proc/{pid}/task").iterdir()
    return [int(word) for task in tasks for word in (task / "children").read_text().split()]


@pytest.mark.parametrize("name", MODELS)
def test_every_setting_gives_the_same_results(name, target):
    graph = read_graph(MODELS[name])
    sizes = {"rows": 45, "width": 83}
    inputs = [
        normal(*(sizes.get(size, size) for size in port.shape)) for port in Signature(graph).inputs
    ]
    usual = compile_graph(graph, target=target)
    expected, knobs = usual.run(inputs), usual._compiled.knobs()
    assert knobs
    for seed in seeds(25 if target == "cpu" else 2):
        draw = random.Random(seed)
        schedules = {
            key: {
                knob: draw.choice([each.least, each.most, draw.randint(each.least, each.most)])
                for knob, each in own.items()
                if draw.random() < 0.6
            }
            for key, own in knobs.items()
        }
        model = compile_graph(graph, target=target, schedules=schedules)
        assert max(map(relative_error, model.run(inputs), expected)) < 1e-5, schedules
        for key, own in model._compiled.knobs().items():
            knobs[key] = {**own, **knobs.get(key, {})}


def test_the_planners_close_calls_can_be_overruled():
    graph = read_graph(MODELS["attention"])

    def report(key, **settings):
        return compile_graph(graph, schedules={key: settings}).report()

    last, first = "float32 3x50x40 add over 170", "float32 3x50x170 add over 24"
    assert len(report(last, fused=0)["kernels"]) == len(report(last, fused=1)["kernels"]) + 1
    reasons = [
        [copy["reason"] for copy in report(first, copies=value)["copies"]] for value in (0, 2)
    ]
    assert ["a tuning record asks for it" in each for each in reasons] == [False, True]


def test_tuning_happens_once_and_is_remembered(target, capsys):
    a, b = normal(70, 90), normal(90, 100)
    for searches in (True, False):
        assert_same([sessile.kernel(PRODUCT, target, tune=2)(a, b)], [a @ b])
        assert ("Tuning [" in capsys.readouterr().err) == searches
    (record,) = stored()
    assert record["shapes"] == "A: float32[70, 90], B: float32[90, 100]"
    assert record["speedup"] >= 1
    assert record["schedules"][KEY]


def test_the_command_searches_and_saves_its_record(dense, capsys):
    assert main(["tune", str(dense), "--seconds", "3", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["candidates"] > 0
    assert (result["failures"], [result["record"]]) == ({}, stored())


def test_only_a_winner_replaces_the_default(monkeypatch):
    for wins in (False, True):
        monkeypatch.setattr(tuner._native, "wins", lambda *_, wins=wins: wins)
        store(pin({"tile_rows": 1}, pinned=False))
        tuner.tune(dense_job(), 0.01)
        assert stored()[0]["schedules"][KEY]["tile_rows"] == (1 if wins else "auto")


def test_a_pinned_record_applies_and_stays(dense, capsys):
    record = pin({"tile_rows": 3, "tile_vectors": 2.0, "task_rows": "auto"}, note="mine")
    store(record)
    assert (
        settings_of(sessile.compile(dense)).items() >= {"tile_rows": 3, "tile_vectors": 2}.items()
    )
    assert main(["tune", str(dense)]) == 0
    assert "pinned" in capsys.readouterr().out
    assert stored() == [record]
    assert settings_of(sessile.compile(dense, threads=7))["tile_rows"] != 3


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"tile_rowz": 2}, "no such knob"),
        ({"tile_rows": 999}, "found 999"),
        ({"tile_rows": "x"}, "whole number"),
        ([], "whole number"),
    ],
)
def test_a_mistake_in_a_record_is_named(settings, complaint):
    store(pin(settings))
    with pytest.warns(UserWarning, match=complaint):
        model = sessile.compile(DENSE)
    x = normal(70, 90)
    assert_same(model.run([x]), compile_graph(read_graph(DENSE)).run([x]))


def test_the_first_version_of_the_file_still_applies(monkeypatch):
    store()
    shutil.copy(ROOT / "tests/data/tuning_records_1.json", records_path())
    monkeypatch.setattr(tuner, "describe_device", lambda *_: "any processor")
    assert settings_of(sessile.compile(DENSE))["tile_rows"] == 3
    kernel = sessile.kernel(PRODUCT)
    kernel(normal(70, 90), normal(90, 100))
    assert settings_of(kernel)["tile_rows"] == 2


def test_a_damaged_file_is_set_aside_and_a_newer_one_left_alone():
    store(version=2)
    with pytest.warns(UserWarning, match="version 2"):
        sessile.compile(DENSE)
    with pytest.raises(sessile.Error, match="version 2"):
        tuner.tune(dense_job(), 1)
    Path(records_path()).write_text("{ mine")
    with pytest.warns(UserWarning, match="not valid JSON"):
        records.save_record(pin({}))
    assert [path.read_text() for path in Path(records_path()).parent.glob("*damaged*")] == [
        "{ mine"
    ]
    assert len(stored()) == 1


def test_concurrent_writers_lose_nothing():
    program = """import sys; from sessile._tune.records import save_record
for number in range(30): save_record({"kernel": str(number), "device": sys.argv[1]})"""
    writers = [subprocess.Popen([sys.executable, "-c", program, name]) for name in "abcd"]
    assert [writer.wait() for writer in writers] == [0] * 4
    assert len(stored()) == 120


def test_a_wrong_candidate_is_refused():
    bench = Bench(dense_job())
    bench.expected[0][3] += 0.1
    with pytest.raises(sessile.Error, match="'y' differs"):
        bench.trial({KEY: {"tile_rows": 2}})


def test_a_crash_and_a_hang_do_not_end_the_search(monkeypatch):
    mishaps, exchange, answered = [signal.SIGSTOP, signal.SIGKILL], LocalWorker.exchange, []

    def unlucky(worker, seconds, request, *job):
        if request[0] == "trial" and mishaps:
            worker.running[0].send_signal(mishaps.pop())
            seconds = 1
        answer = exchange(worker, seconds, request, *job)
        answered.append(request[0])
        return answer

    monkeypatch.setattr(LocalWorker, "exchange", unlucky)
    monkeypatch.setattr(tuner._native.Search, "is_settled", lambda _: "trial" in answered)
    result = tuner.tune(dense_job(), 100)
    assert result["failures"] == {
        "its process ended with status -9": 1,
        "it took longer than 1 s": 1,
    }
    assert result["candidates"] == 3


def test_ctrl_c_leaves_the_records_and_no_process(dense):
    store(other := {"kernel": "other", "device": "other"})
    command = [sys.executable, "-m", "sessile", "tune", dense, "--seconds", "600"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while not (children := children_of(process.pid)):
            time.sleep(0.05)
        time.sleep(1)
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate()[1]
    assert process.returncode == 130
    assert not os.path.exists(f"/proc/{children[0]}")
    assert stored() == [other]


def test_inputs_that_the_model_refuses_are_reported():
    model = parse_model("float[n] x", "y", "y = Reshape(x, [3, -1])")
    with pytest.raises(sessile.Error, match="fails on the example inputs"):
        sessile.compile(model, tune=True)
    assert sessile.compile(model, shapes={"x": (3,)}, tune=0.1).run([np.ones(3, np.float32)])
