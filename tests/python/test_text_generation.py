"""The text generation example, with a small seeded Llama, or with SmolLM2 if it was exported."""

import os
from pathlib import Path

import pytest

REASON = "the text generation example needs torch, transformers and onnxscript to export its model"
torch = pytest.importorskip("torch", reason=REASON)
transformers = pytest.importorskip("transformers", reason=REASON)
pytest.importorskip("onnxscript", reason=REASON)

import text_generation  # noqa: E402


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """SESSILE_TEST_SMOLLM2 may name the folder that the example wrote, which takes minutes."""
    if folder := os.environ.get("SESSILE_TEST_SMOLLM2"):
        original = text_generation.load_original()
    else:
        torch.manual_seed(0)
        config = transformers.LlamaConfig(
            vocab_size=300,
            hidden_size=96,
            intermediate_size=128,
            num_hidden_layers=2,
            num_attention_heads=6,
            num_key_value_heads=2,
            initializer_range=0.2,
            attn_implementation="eager",
        )
        original = transformers.LlamaForCausalLM(config)
        folder = tmp_path_factory.mktemp("export") / "llama"
        text_generation.export(original, folder)
    return original, text_generation.Generator(Path(folder), original.config)


@pytest.mark.parametrize("length", [1, 7, 40])
def test_the_tokens_are_those_of_transformers(models, length):
    original, generator = models
    prompt = list(range(200, 200 + length))
    expected = text_generation.generate_with_transformers(original, prompt, 16)
    assert list(generator.generate(prompt, 16)) == expected


def test_each_step_updates_the_caches_in_place(models):
    original, generator = models
    report = generator.decode.report()
    donations = {donation["input"]: donation["output"] for donation in report["donations"]}
    names = text_generation.cache_shapes(original.config)
    assert donations == {name: f"next_{name}" for name in names}
    assert report["copies"] == []
