"""Times a step of training with AdamW in eager mode, under Inductor and under Sessile.

Each engine runs alone in a process of its own, with empty caches.
"""

import argparse
import json
import os
import resource
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

ENGINES = ("sessile", "eager", "inductor")
NAMES = ("bert", "llama", "resnet18_broken", "resnet18", "mobilenet_v3_large")
STEPS, WARM_UP = 9, 3


def build(name: str) -> Any:
    import torch

    import workloads

    def builder() -> Any:
        if name == "bert":
            sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 3}
            return workloads.text_model("bert", 8, 128, **sizes)
        if name == "llama":
            sizes = {"hidden_size": 512, "intermediate_size": 1408, "num_hidden_layers": 2}
            heads = {"num_attention_heads": 8, "num_key_value_heads": 2}
            return workloads.text_model("llama", 1, 1024, vocab_size=2000, **sizes, **heads)
        return workloads.torchvision_model(name.removesuffix("_broken"), 16, 96)

    module, inputs = workloads.build(builder)
    for layer in module.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            # Without a momentum, each of them reads a counter, which breaks Dynamo's graph.
            layer.momentum = None if name.endswith("_broken") else 0.1
    return module.train(), inputs


def time_engine(name: str, engine: str) -> dict[str, Any]:
    import torch

    module, inputs = build(name)
    optimiser = torch.optim.AdamW(module.parameters(), lr=1e-4)
    forward, update = module, optimiser.step
    if engine != "eager":
        forward, update = (torch.compile(each, backend=engine) for each in (forward, update))
    torch.manual_seed(1)
    times, losses = [], []
    for _ in range(STEPS):
        start = time.perf_counter()
        loss = (forward(*inputs.values()) - 1).square().mean()
        loss.backward()
        update()
        optimiser.zero_grad()
        times.append(time.perf_counter() - start)
        losses.append(loss.item())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    step = 1e3 * statistics.median(times[WARM_UP:])
    return {"step": step, "first": times[0], "memory": peak, "losses": losses[:WARM_UP]}


def race(name: str, engines: list[str]) -> str:
    import report
    from run import ask

    runs = {}
    for engine in engines:
        with tempfile.TemporaryDirectory() as cache:
            caches = {"TORCHINDUCTOR_CACHE_DIR": cache, "SESSILE_CACHE_DIR": cache}
            runs[engine] = ask(__file__, name, "--engine", engine, environment=os.environ | caches)
    ours, eager = runs["sessile"], runs["eager"]
    np.testing.assert_allclose(ours["losses"], eager["losses"], rtol=1e-3)
    steps, firsts, peaks = (
        " / ".join(f"{run[key]:.{digits}f}" for run in runs.values())
        for key, digits in (("step", 0), ("first", 1), ("memory", 0))
    )
    speedup = min(runs[each]["step"] for each in engines[1:]) / ours["step"]
    memory = ours["memory"] / eager["memory"]
    print(
        row := report.cells([name, steps, f"{speedup:.2f}", firsts, peaks, f"{memory:.2f}"]),
        flush=True,
    )
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES, help="or any model of torchvision")
    parser.add_argument("--engine", choices=ENGINES, help="time this one alone, and print JSON")
    parser.add_argument("--quick", action="store_true", help="leave Inductor out")
    parser.add_argument("--publish", action="store_true", help="also put the results in docs/")
    arguments = parser.parse_args()
    if arguments.engine:
        print(json.dumps(time_engine(arguments.names[0], arguments.engine)))
        return

    import report

    rows = [race(name, list(ENGINES[: 2 if arguments.quick else 3])) for name in arguments.names]
    if arguments.publish:
        heading = [
            "Model",
            "Step (ms)",
            "Speed-up",
            "First step (s)",
            "Memory (MB)",
            "Over eager's",
        ]
        page = Path(__file__).resolve().parents[1] / "docs/training.md"
        report.replace_section(page, "training.py", report.table(heading, 1, rows))


if __name__ == "__main__":
    main()
