"""Times one workload under torch.compile, in a process of its own, and prints JSON."""

import argparse
import json
import statistics
import time
from typing import Any

import torch
import torch._inductor.config

import workloads
from sessile._arrays import relative_error
from sessile._bench import race, worker


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("group", choices=workloads.GROUPS)
    parser.add_argument("name")
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--seconds", type=float, required=True)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    torch.set_grad_enabled(False)
    torch._inductor.config.freezing = True
    model, inputs = workloads.build(workloads.GROUPS[arguments.group][arguments.name])

    def run(module: Any) -> list[Any]:
        result = module(*inputs.values())
        return [each.numpy() for each in (result if isinstance(result, tuple) else [result])]

    expected = run(model)
    compiled = torch.compile(model)
    start = time.perf_counter()
    run(compiled)
    ready = time.perf_counter() - start
    worker.repeat(lambda: run(compiled), arguments.seconds / 4, worker.FEWEST_WARM_UP_RUNS)
    times, outputs = worker.repeat(
        lambda: run(compiled), arguments.seconds, worker.FEWEST_TIMED_RUNS
    )
    figures = {
        "version": torch.__version__,
        "seconds": statistics.median(times),
        "ready_seconds": ready,
        "agrees": max(map(relative_error, outputs, expected)) <= race.Rules.tolerance,
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
