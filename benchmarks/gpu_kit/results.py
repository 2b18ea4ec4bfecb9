"""The results so far, as JSON and as a table."""

import json
import statistics
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from gpu_kit.tasks import FAULTS, PEERS, Task
from sessile._files import write_file

MOST_LISTED = 25
ENGINES = ("onnx", "dynamo", "tuned", *PEERS)

Values = dict[str, Any]


def is_fault(task: Task, values: Values) -> bool:
    """A baseline that fails is reported, but is no fault of Sessile's."""
    return values["status"] in FAULTS and task.engine not in PEERS


def _summary(task: Task, values: Values) -> str:
    detail = " ".join(values.get("detail", "").split())[:160]
    return f"{values['status']:10} {'/'.join(task)}{detail and f': {detail}'}"


class Results:
    def __init__(self, folder: Path, machine: Values, tasks: list[Task]) -> None:
        self._folder, self._machine, self._tasks = folder, machine, tasks
        self._results: dict[Task, Values] = {}
        self._is_written = False
        folder.mkdir(parents=True, exist_ok=True)
        self.write()

    def add(self, task: Task, values: Values) -> None:
        self._results[task], self._is_written = values, False
        if task.engine in ENGINES or values["status"] in FAULTS:
            print(_summary(task, values), flush=True)

    def has_faults(self) -> bool:
        return any(is_fault(*result) for result in self._results.items())

    def write(self) -> None:
        if self._is_written:
            return
        document = {
            **self._machine,
            "results": [{**task._asdict(), **values} for task, values in self._results.items()],
            "not_reached": len(self._tasks) - len(self._results),
        }
        for name, text in ("results.json", json.dumps(document)), ("results.txt", self.table()):
            write_file(self._folder / name, lambda file: file.write(f"{text}\n".encode()))  # noqa: B023
        self._is_written = True

    def table(self) -> str:
        versions = ", ".join(f"{name} {each}" for name, each in self._machine["versions"].items())
        parts = [[self._machine["device"], versions], self._counts(), self._times()]
        parts += [self._gaps(), self._faults()]
        return "\n\n".join("\n".join(lines) for lines in parts if lines)

    def _counts(self) -> list[str]:
        counts: dict[str, Counter[str]] = defaultdict(Counter)
        for task in self._tasks:
            name = task.group if task.engine in ENGINES else f"{task.group} ({task.engine})"
            counts[name][self._results.get(task, {}).get("status", "not reached")] += 1
        return [
            f"{name:24} {', '.join(f'{count} {status}' for status, count in each.items())}"
            for name, each in counts.items()
        ]

    def _times(self) -> list[str]:
        rows: dict[str, dict[str, Values]] = defaultdict(dict)
        for task, values in self._results.items():
            for size, times in values["sizes"].items() if values.get("sizes") else ():
                if values["status"] == "passed":
                    rows[f"{task.case} {size}"][task.engine] = times
        engines = [each for each in ENGINES if any(each in row for row in rows.values())]
        if not rows:
            return []
        lines = [
            "Microseconds on the device + on the host; speed-ups of a call over the faster peer.",
            f"{'':34}{''.join(f'{each:>17}' for each in engines)}   onnx dynamo",
        ]
        gains = defaultdict(list)
        for name, row in rows.items():
            line = f"{name[:33]:34}"
            for times in map(row.get, engines):
                line += (
                    f"{times['device_us']:10.1f} +{times['host_us']:5.0f}" if times else " " * 17
                )
            best = min((row[peer]["call_us"] for peer in PEERS if peer in row), default=None)
            for engine in ENGINES[:2]:
                if best and engine in row:
                    gains[engine].append(best / row[engine]["call_us"])
                line += f" {gains[engine][-1]:6.2f}" if best and engine in row else " " * 7
            lines.append(line.rstrip())
        return lines + [
            f"Geometric mean for {engine}, over {len(each)}: {statistics.geometric_mean(each):.2f}"
            for engine, each in gains.items()
        ]

    def _gaps(self) -> list[str]:
        """results.json has every launch."""
        totals: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
        for task, values in self._results.items():
            for size, times in values.get("sizes", {}).items():
                for kernel in times.get("kernels", ()):
                    total = totals[f"{task.case} {size} {kernel['name']}"]
                    total[0] += kernel["us"]
                    total[1] += kernel["floor_us"]
        widest = sorted(totals.items(), key=lambda each: each[1][1] - each[1][0])[:MOST_LISTED]
        lines = [f"{name:60}{time:10.1f}{floor:10.1f}" for name, (time, floor) in widest]
        return lines and [
            "The kernels farthest above their floors, with both in microseconds.",
            *lines,
        ]

    def _faults(self) -> list[str]:
        lines = [_summary(*each) for each in self._results.items() if each[1]["status"] in FAULTS]
        more = len(lines) - MOST_LISTED
        return lines[:MOST_LISTED] + [f"and {more} more in results.json"] * (more > 0)
