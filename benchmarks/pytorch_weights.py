"""Times Hugging Face models under torch.compile, by where their weights lie."""

import copy
import statistics
from functools import partial
from typing import Any

import torch
import transformers

from sessile._arrays import relative_error
from sessile._bench import race, worker

MODELS = ("distilbert/distilbert-base-uncased", "distilbert/distilgpt2")
TOKENS = (16, 128)
TURNS = 10


def calls_for(name: str, tokens: int) -> list[Any]:
    torch.compiler.reset()
    mapped = transformers.AutoModel.from_pretrained(name)
    owned, ids = copy.deepcopy(mapped), torch.arange(tokens)[None]
    settings: list[tuple[Any, dict[str, Any]]] = [
        (mapped, {}),
        (owned, {}),
        (owned, {"freeze": False}),
    ]
    calls = [
        partial(torch.compile(model, backend="sessile", options=options, dynamic=False), ids)
        for model, options in settings
    ]
    expected = owned(ids).last_hidden_state.numpy()
    for call in calls:
        assert relative_error(call().last_hidden_state.numpy(), expected) <= race.Rules.tolerance
    return [*calls, partial(owned, ids)]


def main() -> None:
    torch.set_grad_enabled(False)
    print("| Model | Tokens | As loaded (ms) | Copied (ms) | As arguments (ms) | Eager (ms) |")
    for name in MODELS:
        for tokens in TOKENS:
            calls = calls_for(name, tokens)
            turns = [
                [statistics.median(worker.repeat(call, 0.15, 3)[0]) for call in calls]
                for _ in range(TURNS)
            ]
            cells = [f"{1e3 * statistics.median(each):.1f}" for each in zip(*turns, strict=True)]
            print(f"| {name.split('/')[1]} | {tokens} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
