"""Times Keras models as `sessile.tensorflow.function` and as `tf.function(jit_compile=True)`.

Each runs alone in a process of its own, with empty caches.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import report
from run import ask

ENGINES = ("sessile", "xla")
# The application, the batch, the side of an image, and whether it trains.
CASES = {
    "resnet50": ("ResNet50", 1, 224, False),
    "mobilenet_v2": ("MobileNetV2", 1, 224, False),
    "mobilenet_v2_training": ("MobileNetV2", 8, 96, True),
}


def time_engine(case: str, engine: str) -> dict[str, float]:
    os.environ["KERAS_BACKEND"] = "tensorflow"
    import keras
    import tensorflow as tf

    import sessile.tensorflow

    name, batch, side, trains = CASES[case]
    keras.utils.set_random_seed(0)
    application = getattr(keras.applications, name)
    model = application(weights=None, input_shape=(side, side, 3), classifier_activation=None)
    optimizer = keras.optimizers.SGD(1e-3)

    def step(images: Any) -> Any:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(images, training=trains)))
        if trains:
            optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return loss

    run = (
        sessile.tensorflow.function(step)
        if engine == "sessile"
        else tf.function(step, jit_compile=True)
    )
    images = tf.constant(
        np.random.default_rng(0).standard_normal((batch, side, side, 3), np.float32)
    )
    times, losses = [], []
    for _ in range(12):
        start = time.perf_counter()
        losses.append(float(run(images)))
        times.append(time.perf_counter() - start)
    return {
        "milliseconds": 1e3 * statistics.median(times[3:]),
        "ready": times[0],
        "loss": losses[0],
    }


def race(case: str) -> str:
    with tempfile.TemporaryDirectory() as cache:
        environment = {**os.environ, "SESSILE_CACHE_DIR": cache}
        ours, theirs = (
            ask(__file__, case, "--engine", each, environment=environment) for each in ENGINES
        )
    np.testing.assert_allclose(ours["loss"], theirs["loss"], rtol=1e-3)
    times, waits = (f"{ours[key]:.1f} / {theirs[key]:.1f}" for key in ("milliseconds", "ready"))
    row = report.cells([case, times, f"{theirs['milliseconds'] / ours['milliseconds']:.2f}", waits])
    print(row, flush=True)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, help=", ".join(CASES))
    parser.add_argument("--engine", choices=ENGINES, help="time this one alone, and print JSON")
    parser.add_argument("--publish", action="store_true", help="also put the results in docs/")
    arguments = parser.parse_args()
    if arguments.engine:
        print(json.dumps(time_engine(arguments.cases[0], arguments.engine)))
        return
    rows = [race(case) for case in arguments.cases]
    if arguments.publish:
        page = Path(__file__).resolve().parents[1] / "docs/tensorflow.md"
        table = report.table(["Case", "Time (ms)", "Speed-up", "Ready (s)"], 1, rows)
        report.replace_section(page, "tensorflow_models.py", table)


if __name__ == "__main__":
    main()
