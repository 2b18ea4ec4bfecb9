"""Fine-tunes a pretrained model with its forward pass, backward pass and optimiser all compiled.

ResNet-18 learns scikit-learn's handwritten digits, and DistilBERT to fill gaps in Python's manual.
"""

import argparse
import pydoc_data.topics
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

BATCH = 16

Task = tuple[torch.nn.Module, Callable[[Any, int], Tensor]]
"""A model, and the loss of a function like it on the batch of a step."""


def digits() -> Task:
    import timm
    from sklearn.datasets import load_digits

    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = functional.interpolate(pixels.float().view(-1, 1, 8, 8) / 8 - 1, 64, mode="bilinear")

    def loss_of(model: Any, step: int) -> Tensor:
        chosen = torch.arange(step * BATCH, (step + 1) * BATCH) % len(labels)
        return functional.cross_entropy(model(images[chosen].repeat(1, 3, 1, 1)), labels[chosen])

    # Batches are small, so the normalisations keep their pretrained statistics.
    return timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10).eval(), loss_of


def manual() -> Task:
    import transformers

    name, length = "distilbert/distilbert-base-uncased", 32
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    text = tokenizer.tokenize(" ".join(pydoc_data.topics.topics.values()), verbose=False)
    rows = torch.tensor(tokenizer.convert_tokens_to_ids(text)).unfold(0, length, length)

    def loss_of(model: Any, step: int) -> Tensor:
        tokens = rows[torch.randint(len(rows), (BATCH,))]
        is_hidden = torch.rand(tokens.shape) < 0.15
        shown = tokens.masked_fill(is_hidden, tokenizer.mask_token_id)
        loss: Tensor = model(shown, labels=tokens.masked_fill(~is_hidden, -100)).loss
        return loss

    return transformers.AutoModelForMaskedLM.from_pretrained(name).train(), loss_of


TASKS = {"resnet18": (digits, 1e-4), "distilbert": (manual, 5e-5)}


def fine_tune(name: str, steps: int, is_compiled: bool = True) -> list[float]:
    torch.manual_seed(0)
    prepare, rate = TASKS[name]
    model, loss_of = prepare()
    optimiser = torch.optim.AdamW(model.parameters(), rate)
    forward, update = model, optimiser.step
    if is_compiled:
        forward = torch.compile(forward, backend="sessile")
        update = torch.compile(update, backend="sessile")
    losses = []
    for step in range(steps):
        loss = loss_of(forward, step)
        loss.backward()
        update()
        optimiser.zero_grad()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=TASKS)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--eager", action="store_true", help="leave it to PyTorch, to compare")
    arguments = parser.parse_args()
    losses = fine_tune(arguments.model, arguments.steps, not arguments.eager)
    print(" ".join(f"{loss:.4f}" for loss in losses))
