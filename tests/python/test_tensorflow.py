"""TensorFlow gets a process of its own, since Keras has one back end and others here use JAX."""

import os
import subprocess
import sys
from pathlib import Path


def test_tensorflow_functions():
    checks = Path(__file__).with_name("tensorflow_checks.py")
    finished = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", checks],
        env={**os.environ, "KERAS_BACKEND": "tensorflow"},
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stdout[-8000:] + finished.stderr[-2000:]
