"""The process of one job, which finds it in the current folder."""

import importlib
import json
import os
import sys
import traceback
from pathlib import Path
from types import ModuleType

from gpu_kit import evidence
from gpu_kit.results import ENGINES
from gpu_kit.tasks import Settings, SkippedError, Task, record, send


def module_of(task: Task) -> ModuleType:
    """Each has `run` and `subject`. Only some import PyTorch, which takes seconds."""
    names = {"interface": "interface", "model": "user_model"}
    name = names.get(task.group, "engines" if task.engine in ENGINES else "checks")
    return importlib.import_module(f"gpu_kit.{name}")


def attempt(task: Task, settings: Settings, action: str) -> bool:
    try:
        if action == "run":
            module_of(task).run(task, settings)
        else:
            subject = module_of(task).subject(task, settings)
            evidence.gather(subject, settings.failure_folder(task), shrinks=action == "shrink")
    except SkippedError as reason:
        record(status="skipped", detail=str(reason))
    except Exception as error:
        traceback.print_exc()
        status = "wrong" if isinstance(error, AssertionError) else "failed"
        record(status=status, detail=f"{type(error).__name__}: {str(error).strip()[:2000]}")
        return False
    else:
        record(status="passed")
    return True


def main() -> None:
    settings, action, tasks = json.loads(Path("job").read_text())
    for position, task in enumerate(tasks):
        if position > 0:
            send(next=True)
        # A fault can leave the GPU's context unusable.
        if not attempt(Task(*task), Settings(*settings), action):
            return


if __name__ == "__main__":
    main()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)  # Unloading PyTorch takes seconds.
