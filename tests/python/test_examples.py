import os
from pathlib import Path

import numpy as np
import onnx
import pytest

import make_small_network
import sentence_embeddings
from support import SMALL_NETWORK, relative_error, run_onnxruntime


@pytest.fixture(scope="module")
def embedder():
    return sentence_embeddings.Embedder()


def test_the_bundled_model_is_what_its_script_writes():
    assert onnx.load(SMALL_NETWORK) == make_small_network.make_network()


@pytest.mark.parametrize(
    ("batch", "length"), [(1, 1), (1, 7), (3, 16), (2, 129), (17, 5), (1, 512)]
)
def test_one_compile_serves_any_batch_and_length(embedder, batch, length):
    random = np.random.default_rng(length)
    lengths = random.integers(1, length + 1, (batch, 1))
    inputs = {
        "input_ids": random.integers(0, 30522, (batch, length)),
        "attention_mask": (np.arange(length) < lengths).astype(np.int64),
        "token_type_ids": random.integers(0, 2, (batch, length)),
    }
    cache = Path(os.environ["SESSILE_CACHE_DIR"])
    compiled = set(cache.rglob("*"))
    (actual,) = embedder.model.run(inputs)
    assert relative_error(actual, run_onnxruntime(embedder.path, inputs)[0]) < 1e-4
    assert set(cache.rglob("*")) == compiled


def test_embeddings_find_the_related_sentence_and_ignore_padding(embedder):
    sentences = sentence_embeddings.SENTENCES
    vectors = embedder.embed(sentences)
    assert "compiler" in sentences[1 + np.argmax(vectors[1:] @ vectors[0])]
    assert relative_error(embedder.embed(sentences[1:2])[0], vectors[1]) < 1e-4


def test_the_network_in_tile_learns_digits():
    from train_digits import train

    assert train() >= 0.97


def test_fine_tuning_has_the_losses_of_eager_mode():
    from fine_tuning import fine_tune

    # Each step magnifies rounding about tenfold, in eager mode too.
    ours, theirs = (fine_tune("resnet18", 3, is_compiled) for is_compiled in (True, False))
    np.testing.assert_allclose(ours, theirs, rtol=5e-4)
