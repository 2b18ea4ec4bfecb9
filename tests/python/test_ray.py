"""Tuning and batch inference on a real Ray cluster, which stays on this machine's loopback."""

import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import onnx
import pytest

import sessile
from support import ROOT, SMALL_NETWORK
from test_tuning import DENSE, children_of

HEAD = """import sys, ray
cluster = ray.init("local", num_cpus=2, num_gpus=0, resources={"TPU": 0}, include_dashboard=False,
                   object_store_memory=200_000_000, _temp_dir=sys.argv[1], log_to_driver=False)
print(cluster.address_info["gcs_address"], flush=True)
sys.stdin.read()
ray.shutdown()
"""


class Cluster:
    def __init__(self, head, environment):
        self.head, self.environment = head, environment
        self.address = head.stdout.readline().strip()

    def start(self, *words):
        command = [sys.executable, *map(str, words)]
        return subprocess.Popen(
            command, env=self.environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        )

    def busy_tuning_actors(self):
        found, waiting = [], [self.head.pid]
        while waiting:
            pid = waiting.pop()
            try:
                waiting += children_of(pid)
                if b"TuningActor.call" in Path(f"/proc/{pid}/cmdline").read_bytes():
                    found.append(pid)
            except (FileNotFoundError, ProcessLookupError):
                continue
        return found


@pytest.fixture(scope="module")
def cluster():
    # The paths of Ray's sockets must be short.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        # Without this file Ray asks clouds' metadata servers where it runs, statistics or not.
        Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        environment = {
            **os.environ,
            "HOME": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            # Despite its name, this keeps Ray on loopback on Linux too.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        command = [sys.executable, "-c", HEAD, home]
        with subprocess.Popen(
            command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        ) as head:
            running = Cluster(head, environment)
            assert running.address.startswith("127.0.0.1:")
            yield running


def test_tuning_goes_on_when_a_worker_is_killed(cluster, tmp_path):
    path = tmp_path / "dense.onnx"
    model = onnx.ModelProto.FromString(DENSE.SerializeToString())
    onnx.save(model, path, save_as_external_data=True, location="weights")
    words = ["tune", path, "--ray", cluster.address, "--threads", 1, "--seconds", 20, "--json"]
    with cluster.start("-m", "sessile", *words) as tuner:
        while len(actors := cluster.busy_tuning_actors()) < 2 and tuner.poll() is None:
            time.sleep(0.01)
        if actors:
            os.kill(actors[0], signal.SIGKILL)
        output, errors = tuner.communicate()
    assert tuner.returncode == 0, errors
    result = json.loads(output)
    assert (result["workers"], result["lost_workers"], result["failures"]) == (2, 1, {})
    assert result["candidates"] > 0
    assert result["record"] in json.loads(Path(result["records"]).read_text())["records"]


def test_a_cluster_without_room_is_an_error(cluster):
    words = ["tune", SMALL_NETWORK, "--ray", cluster.address, "--threads", 3]
    with cluster.start("-m", "sessile", *words) as tuner:
        assert "fewer --threads" in tuner.communicate()[1].splitlines()[-1]
    assert tuner.returncode == 1


def test_the_example_maps_a_model_over_a_data_set(cluster):
    from ray_inference import make_images

    with cluster.start(
        ROOT / "examples/ray_inference.py", "--address", cluster.address, "--images", 200
    ) as example:
        output, errors = example.communicate()
    expected = sessile.compile(SMALL_NETWORK).run([make_images(200)])[0].argmax(axis=1)
    assert f"Labels: {' '.join(map(str, expected))}\n" in output, errors


@pytest.mark.parametrize("address", ["local", "", "auto"])
def test_no_cluster_is_ever_started(address, monkeypatch):
    import ray

    from sessile._tune.cluster import connected

    monkeypatch.setenv("RAY_ADDRESS", "local")
    monkeypatch.setattr(ray, "init", lambda **settings: pytest.fail(f"Ray got {settings}"))
    with pytest.raises(sessile.Error, match="running cluster"), connected(address):
        pass
    monkeypatch.setattr(sys, "argv", ["example", "--address", address])
    with pytest.raises(SystemExit, match="2"):
        runpy.run_path(str(ROOT / "examples/ray_inference.py"), run_name="__main__")
