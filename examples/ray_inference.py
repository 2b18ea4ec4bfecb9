"""Maps an ONNX model over a Ray Data set. Each worker compiles it once.

pip install 'sessile[ray]'
python examples/ray_inference.py --address HOST:PORT
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import ray

import sessile

THREADS = 1


class Classifier:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.model = sessile.compile(model, threads=THREADS)

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        scores = self.model.run([batch["image"]])[0]
        return {"number": batch["number"], "label": scores.argmax(axis=1)}


def make_images(count: int) -> Any:
    return np.random.default_rng(0).standard_normal((count, 3, 32, 32), np.float32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--address", required=True, help="of a running cluster")
    parser.add_argument("--images", type=int, default=1000)
    arguments = parser.parse_args()
    # Ray would start a cluster, which reports usage and asks cloud servers where it runs.
    if ":" not in arguments.address:
        parser.error("--address must be the HOST:PORT of a running cluster")
    ray.init(address=arguments.address, log_to_driver=False)

    # The model travels as a ModelProto, since the nodes need not share a file system.
    model = onnx.load(Path(__file__).with_name("small_network.onnx"))
    rows = [
        {"number": number, "image": image}
        for number, image in enumerate(make_images(arguments.images))
    ]
    labelled = ray.data.from_items(rows).map_batches(
        Classifier,
        fn_constructor_args=[model],
        batch_size=64,
        num_cpus=THREADS,
        compute=ray.data.ActorPoolStrategy(min_size=1, max_size=64),
    )
    labels = {row["number"]: row["label"] for row in labelled.iter_rows()}
    print("Labels:", *(labels[number] for number in sorted(labels)))


if __name__ == "__main__":
    main()
