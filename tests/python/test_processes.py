"""Exits, forks and failures leave no process crashed or hung, and no model unusable."""

import subprocess
import sys
import textwrap

import onnx
import pytest

import sessile
from support import parse_model

PRELUDE = """
import os, resource, signal, sys, threading, time, warnings
import numpy as np
import sessile
warnings.simplefilter("ignore", DeprecationWarning)
folder = sys.argv[1]
small, saved = f"{folder}/small.onnx", f"{folder}/large.sessile"

def in_background(action):
    def repeat():
        while True:
            action()
    threading.Thread(target=repeat, daemon=True).start()

def in_child(action):
    if (child := os.fork()) == 0:
        signal.alarm(30)
        action()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0

def ones(rows, width):
    return [np.ones((rows, width), "f")]
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")

    def product(width):
        return parse_model(f"float[n, {width}] x", "y", "y = MatMul(x, w)", w=(width, width))

    onnx.save(product(64), folder / "small.onnx")
    # Its weights are large enough to wait for the first run.
    sessile.compile(product(3000)).save(folder / "large.sessile")

    def run(program):
        command = [sys.executable, "-c", PRELUDE + textwrap.dedent(program), folder]
        finished = subprocess.run(command, capture_output=True, text=True, timeout=120)
        assert (finished.returncode, finished.stderr) == (0, "")

    return run


WORK = {
    "running": "model = sessile.compile(small); work = lambda: model.run(ones(300, 64))",
    "compiling": "from sessile._model import compile_graph\n"
    "graph = sessile._source.read_graph(small)\n"
    "work = lambda: compile_graph(graph, lambda stage, text: None)",
    "specialising": "sizes = iter(range(1, 10**6))\n"
    "kernel = sessile.kernel('function (A) -> (B) { B = A + 1; }')\n"
    "work = lambda: kernel(*ones(1, next(sizes)))",
    "loading": "work = lambda: sessile.load(saved).run(ones(1, 3000))",
    "saving": "model = sessile.compile(small); work = lambda: model.save(f'{folder}/copy')",
}


@pytest.mark.parametrize("work", WORK)
def test_exit_while_a_daemon_thread_works(work, run):
    for seconds in 0.05, 0.2:
        run(f"{WORK[work]}\nin_background(work)\nin_background(work)\ntime.sleep({seconds})")


@pytest.mark.parametrize("work", ["running", "compiling", "specialising"])
def test_fork_while_another_thread_works(work, run):
    run(f"{WORK[work]}\nin_background(work)\nfor _ in range(20): in_child(work)")


def test_fork_during_a_first_run(run):
    run("""
        for delay in 0.001, 0.003, 0.01:
            model = sessile.load(saved)
            (thread := threading.Thread(target=model.run, args=[ones(1, 3000)])).start()
            time.sleep(delay)
            in_child(lambda: model.run(ones(1, 3000)))
            thread.join()
    """)


def test_a_forked_child_runs_or_refuses(run, target):
    run(f"""
        model = sessile.compile(small, {target!r})
        (expected,) = model.run(ones(2, 64))
        def use():
            try:
                assert (model.run(ones(2, 64))[0] == expected).all()
            except sessile.Error as error:
                assert {target!r} != "cpu" and "forked" in str(error)
        in_child(use)
    """)


def test_a_first_run_that_fails_leaves_the_model_usable(run):
    run("""
        model, inputs = sessile.load(saved, threads=1), ones(1, 3000)
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        limits = resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (used + (10 << 20), limits[1]))
        try:
            model.run(inputs)
            sys.exit("there was enough memory")
        except sessile.Error:
            resource.setrlimit(resource.RLIMIT_AS, limits)
        assert (model.run(inputs)[0] == sessile.load(saved).run(inputs)[0]).all()
    """)
