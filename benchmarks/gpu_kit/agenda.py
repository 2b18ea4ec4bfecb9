"""Which jobs there are, with the most telling first."""

import itertools
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from gpu_kit.jobs import Job, find_sanitizer
from gpu_kit.tasks import SANITIZERS, UNEXPORTED, Settings, Task

CHECK_SECONDS = 40
SLOW_CHECK_SECONDS = 180
"""Under a sanitizer, or through PoCL, which can take a minute to build one kernel."""
MODEL_SECONDS = 240
OPERATORS_IN_A_PROCESS = 25
"""Opening a GPU takes longer than one of them does. A failure still costs only itself."""
SANITIZED_GROUPS = (
    "products",
    "attention",
    "gradients",
    "groups",
    "group_attention",
    "fusion",
    "lines",
    "views",
)
SANITIZED_CASES = 2


class Agenda(NamedTuple):
    checks: list[Job]
    timings: list[Job]


def _in_turns(lists: list[list[Task]]) -> list[Task]:
    return [task for row in itertools.zip_longest(*lists) for task in row if task]


def _check_tasks(index: dict[str, Any], target: str) -> list[Task]:
    groups = {
        group: [Task(group, case, target) for case in cases]
        for group, cases in index["checks"].items()
        if not group.startswith("group") or target == "cuda"
    }
    first, last = groups.pop("interface", []), groups.pop("operators", [])
    tasks = first + _in_turns(list(groups.values()))
    if target == "cuda" and find_sanitizer():
        tasks += [
            task._replace(engine=tool)
            for group in SANITIZED_GROUPS
            for task in groups.get(group, [])[:SANITIZED_CASES]
            for tool in SANITIZERS
        ]
    # ONNX lists like cases together, so a stride reaches more operators in a short run.
    stride = len(last) // OPERATORS_IN_A_PROCESS + 1
    return tasks + [task for start in range(stride) for task in last[start::stride]]


def _timing_tasks(index: dict[str, Any], settings: Settings) -> list[Task]:
    cases = [(group, case) for group, names in index["timings"].items() for case in names]
    tasks = [Task("model", name, way) for name in settings.models for way in ("onnx", "tuned")]
    tasks += [
        Task(*case, engine)
        for case in cases
        for engine in ("onnx", "eager", "inductor", "dynamo")
        if (case[0], engine) != (UNEXPORTED, "onnx")
    ]
    return tasks


def _names_of(task: Task, kind: str) -> list[str]:
    names = [kind, task.group, f"{task.group}/{task.case}", "/".join(task)]
    return [*names, "sanitizer"] if task.engine in SANITIZERS else names


def make_agenda(
    index: dict[str, Any], settings: Settings, targets: list[str], patterns: list[str]
) -> Agenda:
    """Raises `ValueError` for a pattern that chooses nothing."""
    kinds = {
        "checks": [task for target in targets for task in _check_tasks(index, target)],
        "timings": _timing_tasks(index, settings),
    }
    chosen: set[Task] = set()
    for pattern in patterns or kinds:
        found = {
            task
            for kind, tasks in kinds.items()
            for task in tasks
            if any(fnmatchcase(name, pattern) for name in _names_of(task, kind))
        }
        if patterns and not found:
            groups = dict.fromkeys(task.group for tasks in kinds.values() for task in tasks)
            raise ValueError(f"no case here matches {pattern!r}: the groups are {' '.join(groups)}")
        chosen |= found
    chosen |= {task for task in kinds["timings"] if task.group == "model"}

    checks: list[Job] = []
    for task in filter(chosen.__contains__, kinds["checks"]):
        batch = checks[-1].tasks if checks else []
        is_alike = bool(batch) and batch[0]._replace(case=task.case) == task
        if task.group == "operators" and is_alike and len(batch) < OPERATORS_IN_A_PROCESS:
            batch.append(task)
        else:
            is_slow = task.engine in SANITIZERS or settings.is_small
            checks.append(Job([task], SLOW_CHECK_SECONDS if is_slow else CHECK_SECONDS))
    return Agenda(
        checks, [Job([task], MODEL_SECONDS) for task in kinds["timings"] if task in chosen]
    )
