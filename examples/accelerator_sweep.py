"""Plots a quantised model's cycles on Gemmini, by the size of the array and of the scratchpad.

    pip install huggingface_hub matplotlib
    python examples/accelerator_sweep.py

The model is all-MiniLM-L6-v2 in int8, on 128 tokens. It is downloaded from huggingface.co on first
use (23 MB). Give `--model` any quantised ONNX file of fixed shapes to sweep that instead.
"""

import argparse

from matplotlib.figure import Figure

import sessile
from sessile.isa.accelerators import gemmini


def minilm() -> tuple[str, dict[str, tuple[int, int]]]:
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    return path, dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), (1, 128))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", help="an ONNX, StableHLO or HLO file")
    parser.add_argument("--arrays", type=int, nargs="+", default=[16, 32, 64, 128])
    parser.add_argument("--scratchpads", type=int, nargs="+", default=[32, 64, 256], help="in KiB")
    parser.add_argument("--output", default="sweep.png")
    arguments = parser.parse_args()
    path, shapes = (arguments.model, None) if arguments.model else minilm()

    figure = Figure(layout="constrained")
    axes = figure.subplots()
    print("Array  Scratchpad       Cycles  Busiest engine")
    for kib in arguments.scratchpads:
        cycles = []
        for size in arguments.arrays:
            unit = gemmini(size, scratchpad_kib=kib)
            counts = sessile.compile(path, target=unit, shapes=shapes).report()["accelerator"]
            cycles.append(counts["cycles"])
            engine = max(counts["engines"], key=counts["engines"].get)
            share = counts["engines"][engine] / max(cycles[-1], 1)
            print(f"{size:5}  {kib:6} KiB  {cycles[-1]:11,}  {engine}, {share:.0%}", flush=True)
        axes.plot(arguments.arrays, cycles, "o-", label=f"{kib} KiB")
    axes.set_xscale("log", base=2)
    axes.set_xticks(arguments.arrays, map(str, arguments.arrays))
    axes.set(xlabel="Side of the array", ylabel="Cycles", ylim=(0, None))
    axes.legend(title="Scratchpad")
    figure.savefig(arguments.output)
    print(f"Wrote {arguments.output}.")


if __name__ == "__main__":
    main()
