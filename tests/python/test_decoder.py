"""`sessile.Decoder`, on small seeded decoders in both usual spellings."""

import numpy as np
import onnxruntime
import pytest
from onnx import save
from tokenizers import Tokenizer, models, pre_tokenizers

import sessile
import text_generation
from decoder_workloads import CONTEXT, Shape, Writer
from sessile._devices import list_devices

VOCABULARY = 200


def seeded(bits):
    model = Writer(Shape(64, 96, 2, 4, 2, VOCABULARY, bits)).model()
    for node in model.graph.node:
        for attribute in node.attribute:
            if attribute.name == "accuracy_level":
                attribute.i = 1
    return model


@pytest.fixture(scope="module", params=[32, 4])
def pair(request):
    model = seeded(request.param)
    return model, sessile.Decoder(model)


def greedy(model, prompt, count):
    """Reads the whole text again for each token, so no cache takes part."""
    session = onnxruntime.InferenceSession(model.SerializeToString())
    empty = {port.name: np.zeros((1, 2, 0, 16), np.float32) for port in session.get_inputs()[2:]}
    tokens = list(prompt)
    for _ in range(count):
        ids = np.array([tokens])
        feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), **empty}
        tokens.append(int(session.run(["logits"], feeds)[0].argmax()))
    return tokens[len(prompt) :]


@pytest.mark.parametrize(("length", "count"), [(1, 8), (7, 150), (1100, 4)])
def test_greedy_tokens_are_those_of_a_run_without_a_cache(pair, length, count):
    model, decoder = pair
    prompt = np.random.default_rng(length).integers(0, VOCABULARY, length)
    assert list(decoder.generate(prompt, count)) == greedy(model, prompt, count)


@pytest.mark.skipif(len(list_devices()) < 2, reason="needs a GPU target")
def test_caches_stay_on_a_gpu_and_grow_in_place(monkeypatch):
    model, prompt = seeded(4), list(range(1, 40))
    decoder = sessile.Decoder(model, target=list_devices()[1]["target"])
    monkeypatch.setattr(sessile.Model, "run", None)  # It would copy them both ways.
    assert list(decoder.generate(prompt, 100)) == greedy(model, prompt, 100)
    assert sum(copy["bytes"] for copy in decoder._model.report()["copies"]) < 139 * 2 * 16 * 4


def test_the_size_of_a_head_may_be_open_as_the_model_builder_leaves_it():
    model = seeded(4)
    for port in model.graph.input[2:]:
        port.type.tensor_type.shape.dim[3].dim_param = "kv_cache_dim"
    assert list(sessile.Decoder(model).generate([3, 1, 4], 5)) == greedy(model, [3, 1, 4], 5)


@pytest.mark.parametrize("bits", [32, 4])
def test_a_step_copies_no_cache_and_fuses_attention(bits):
    decoder = sessile.Decoder(seeded(bits))
    list(decoder.generate([1] * 1500, 2))
    report = decoder._model.report()
    cache_bytes = 1500 * 2 * 16 * 4
    assert report["workspace_bytes"] < cache_bytes / 2
    assert sum(copy["bytes"] for copy in report["copies"]) < cache_bytes / 20


def test_texts_that_take_turns_do_not_disturb_each_other(pair):
    prompts = [[1, 2, 3], [9, 8]]
    alone = [list(pair[1].generate(prompt, 12)) for prompt in prompts]
    turns = zip(*(pair[1].generate(prompt, 12) for prompt in prompts), strict=True)
    assert [list(text) for text in zip(*turns, strict=True)] == alone


def test_sampling_follows_its_seed_and_stops_where_told(pair):
    def sample(**options):
        return list(pair[1].generate([5], 20, **options))

    best = sample()
    assert sample(temperature=1, seed=1) == sample(temperature=1, seed=1) != best
    assert sample(temperature=1, seed=1) != sample(temperature=1, seed=2)
    assert sample(temperature=1, top_p=1e-6) == best
    assert sample(stop=[best[3]]) == best[: best.index(best[3])]


@pytest.mark.parametrize(
    ("prompt", "options", "words"),
    [
        ([], {}, "empty"),
        ([VOCABULARY], {}, "outside the vocabulary"),
        ([-1], {}, "outside the vocabulary"),
        ("text", {}, "whole numbers"),
        ([[1]], {}, "flat list"),
        ([1] * (CONTEXT + 1), {}, "no positions"),
        ([1], {"temperature": -1}, "temperature"),
        ([1], {"top_p": 0}, "top_p"),
        ([1], {"max_new_tokens": -1}, "max_new_tokens"),
    ],
)
def test_bad_requests_are_refused(pair, prompt, options, words):
    with pytest.raises(sessile.Error, match=words):
        next(pair[1].generate(prompt, **options))


def test_a_port_without_a_known_role_is_named():
    model = seeded(32)
    extra = model.graph.input.add()
    extra.CopyFrom(model.graph.input[0])
    extra.name = "speaker"
    with pytest.raises(sessile.Error, match="'speaker'"):
        sessile.Decoder(model)


def test_the_example_prints_the_generated_words(tmp_path, capsys):
    words = {f"w{token}": token for token in range(VOCABULARY - 1)}
    tokenizer = Tokenizer(models.WordLevel({**words, "<|im_end|>": VOCABULARY - 1}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    save(model := seeded(32), tmp_path / "model.onnx")
    text_generation.main(tmp_path, "w5 w6 w7")
    expected = greedy(model, [0, 5, 6, 0, 0], 4)
    assert capsys.readouterr().out.split()[:4] == [f"w{token}" for token in expected]
