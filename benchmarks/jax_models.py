"""Times JAX programs, and a Keras network's training, on Sessile and on JAX's own CPU back end."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from sessile._arrays import read_arrays, relative_error, write_arrays
from sessile._bench import worker

# Batch, length, width, heads and layers.
TRANSFORMERS = {
    "small": (8, 128, 256, 4, 4),
    "base": (1, 128, 768, 12, 12),
    "long": (2, 1024, 256, 4, 2),
}
CASES = [f"{size}_{part}" for size in TRANSFORMERS for part in ("forward", "gradient")] + ["keras"]
VOCABULARY = 1000


def transformer(
    batch: int, length: int, width: int, heads: int, layers: int
) -> tuple[Any, Any, Any]:
    """A causal language model: its logits as a function, its weights and its tokens."""
    import jax
    import jax.numpy as jnp

    random = np.random.default_rng(0)

    def matrix(rows: int, columns: int) -> Any:
        return (random.normal(size=(rows, columns)) * rows**-0.5).astype(np.float32)

    def norm(x: Any, scale: Any) -> Any:
        return (
            (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5) * scale
        )

    def block(x: Any, own: dict[str, Any]) -> Any:
        projected = (norm(x, own["first"]) @ own["qkv"]).reshape(batch, length, 3 * heads, -1)
        q, k, v = jnp.split(projected, 3, 2)
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5
        weights = jax.nn.softmax(
            jnp.where(jnp.tril(jnp.ones((length, length), bool)), scores, -1e30)
        )
        x = x + jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(x.shape) @ own["out"]
        return x + jax.nn.gelu(norm(x, own["second"]) @ own["up"] + own["bias"]) @ own["down"]

    def logits(weights: dict[str, Any], tokens: Any) -> Any:
        x = weights["tokens"][tokens] + weights["positions"]
        for own in weights["blocks"]:
            x = block(x, own)
        return x @ weights["tokens"].T

    blocks = [
        {
            "qkv": matrix(width, 3 * width),
            "out": matrix(width, width),
            "up": matrix(width, 4 * width),
            "down": matrix(4 * width, width),
            "bias": matrix(1, 4 * width)[0],
            "first": np.ones(width, np.float32),
            "second": np.ones(width, np.float32),
        }
        for _ in range(layers)
    ]
    weights = {
        "tokens": matrix(VOCABULARY, width),
        "positions": matrix(length, width),
        "blocks": blocks,
    }
    return logits, weights, random.integers(0, VOCABULARY, (batch, length), np.int32)


def gradient_of(logits: Any) -> Any:
    import jax

    def loss(weights: Any, tokens: Any) -> Any:
        chances = jax.nn.log_softmax(logits(weights, tokens)[:, :-1])
        return -jax.numpy.take_along_axis(chances, tokens[:, 1:, None], -1).mean()

    return jax.grad(loss)


def train_digits(epochs: int) -> dict[str, float]:
    """A convolutional network on scikit-learn's 1,797 digits, of which 397 are held out."""
    os.environ["KERAS_BACKEND"] = "jax"
    import keras
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    images, labels = (images[order] / 16).reshape(-1, 8, 8, 1).astype(np.float32), labels[order]
    keras.utils.set_random_seed(0)
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input((8, 8, 1)),
            layers.Conv2D(32, 3, padding="same"),
            layers.BatchNormalization(momentum=0.9),
            layers.ReLU(),
            layers.Conv2D(64, 3, padding="same", activation="relu"),
            layers.MaxPooling2D(),
            layers.Flatten(),
            layers.Dropout(0.25),
            layers.Dense(10, activation="softmax"),
        ]
    )
    model.compile("adam", "sparse_categorical_crossentropy")
    marks = [time.perf_counter()]
    clock = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: marks.append(time.perf_counter())
    )
    history = model.fit(images[:1400], labels[:1400], 50, epochs, verbose=0, callbacks=[clock])
    answers = model.predict(images[1400:], 397, verbose=0).argmax(1)
    return {
        "accuracy": float((answers == labels[1400:]).mean()),
        "loss": history.history["loss"][-1],
        "ready_seconds": marks[1] - marks[0],
        "seconds": float(np.median(np.diff(marks[1:]))),
    }


def measure(case: str, seconds: float, results: Path) -> dict[str, float]:
    import jax

    if case == "keras":
        return train_digits(10)
    size, part = case.split("_")
    logits, *arguments = transformer(*TRANSFORMERS[size])
    arguments = jax.device_put(arguments)
    function = jax.jit(logits if part == "forward" else gradient_of(logits))

    def run() -> Any:
        return jax.block_until_ready(function(*arguments))

    start = time.perf_counter()
    outputs = jax.tree.leaves(run())
    ready = time.perf_counter() - start
    write_arrays(
        results, {str(position): np.asarray(each) for position, each in enumerate(outputs)}
    )
    worker.repeat(run, seconds / 4, worker.FEWEST_WARM_UP_RUNS)
    times, _ = worker.repeat(run, seconds, worker.FEWEST_TIMED_RUNS)
    return {"ready_seconds": ready, "seconds": statistics.median(times)}


def compare(case: str, seconds: float, rounds: int) -> str:
    figures: dict[str, list[dict[str, float]]] = {"cpu": [], "sessile": []}
    with tempfile.TemporaryDirectory() as folder:
        for number in range(rounds):
            for platform, own in figures.items():
                settings = {"JAX_PLATFORMS": platform, "SESSILE_CACHE_DIR": f"{folder}/{number}"}
                command = [
                    sys.executable,
                    __file__,
                    case,
                    f"--seconds={seconds}",
                    f"--results={folder}/{platform}",
                ]
                own.append(
                    json.loads(subprocess.check_output(command, env={**os.environ, **settings}))
                )
        if case == "keras":
            check = "accuracy " + " and ".join(
                f"{own[0]['accuracy']:.4f}" for own in figures.values()
            )
        else:
            expected, actual = (read_arrays([Path(folder, platform)], []) for platform in figures)
            errors = [relative_error(actual[name], expected[name]) for name in expected]
            check = f"error {max(errors):.1e}"
    times, ready = (
        [statistics.median(each[key] for each in own) for own in figures.values()]
        for key in ("seconds", "ready_seconds")
    )
    return (
        f"| {case} | {1e3 * times[0]:.1f} | {1e3 * times[1]:.1f} | {times[0] / times[1]:.2f} "
        f"| {ready[0]:.1f} | {ready[1]:.1f} | {check} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, help=", ".join(CASES))
    parser.add_argument("--seconds", type=float, default=1.5)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--results", type=Path, help="measure one case here, and write its outputs")
    arguments = parser.parse_args()
    if arguments.results:
        print(json.dumps(measure(arguments.cases[0], arguments.seconds, arguments.results)))
        return
    print("| Case | JAX, ms | Sessile, ms | Speed-up | JAX ready, s | Sessile ready, s | Check |")
    for case in arguments.cases:
        print(compare(case, arguments.seconds, arguments.rounds), flush=True)


if __name__ == "__main__":
    main()
