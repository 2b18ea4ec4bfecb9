"""Runs each workload once on a target, and compares its outputs with ONNX Runtime's."""

import argparse
import sys
from pathlib import Path

import numpy as np

import sessile
from run import add_workload_arguments, export_chosen
from sessile._arrays import relative_error
from sessile._bench.race import Rules


def largest_error(path: Path, target: str) -> float:
    import onnxruntime

    inputs = dict(np.load(path.with_suffix(".npz")))
    expected = onnxruntime.InferenceSession(path).run(None, inputs)
    outputs = sessile.compile(path, target).run(inputs)
    return max(relative_error(*pair) for pair in zip(outputs, expected, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_workload_arguments(parser)
    parser.add_argument("--target", default="cpu", help="see `sessile devices` (default: cpu)")
    arguments = parser.parse_args()
    chosen = export_chosen(arguments)
    failed = []
    for _, name, path in chosen:
        try:
            error = largest_error(path, arguments.target)
            outcome, agrees = f"relative error {error:.1e}", error <= Rules.tolerance
        except sessile.Error as refusal:
            outcome, agrees = str(refusal), False
        print(f"{name:<22}{outcome}", flush=True)
        if not agrees:
            failed.append(name)
    if failed:
        sys.exit(f"no right result for {', '.join(failed)}")
    print(f"All {len(chosen)} agree within {Rules.tolerance:g}.")


if __name__ == "__main__":
    main()
