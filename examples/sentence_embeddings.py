"""Ranks sentences by how near they are in meaning to the first, with all-MiniLM-L6-v2.

    pip install huggingface_hub 'tokenizers<1'
    python examples/sentence_embeddings.py "A query" "One sentence" "Another"

The model, 90 MB, is downloaded from huggingface.co on first use.
"""

import sys

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tokenizers import Tokenizer

import sessile

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
MOST_TOKENS = 256  # What the model was trained to embed.
SENTENCES = [
    "How do I make my model run faster?",
    "The soup needs a little more salt.",
    "A compiler can speed up neural network inference.",
    "Barnacles spend their adult lives fixed to one rock.",
]


class Embedder:
    def __init__(self) -> None:
        self.path = hf_hub_download(REPOSITORY, "onnx/model.onnx")
        # The batch size and the length stay open, so this one compile serves every call.
        self.model = sessile.compile(self.path)
        self.tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
        self.tokenizer.enable_padding()
        self.tokenizer.enable_truncation(MOST_TOKENS)

    def tokenize(self, sentences: list[str]) -> dict[str, NDArray[np.int64]]:
        encodings = self.tokenizer.encode_batch(sentences)
        return {
            "input_ids": np.array([each.ids for each in encodings], np.int64),
            "attention_mask": np.array([each.attention_mask for each in encodings], np.int64),
            "token_type_ids": np.array([each.type_ids for each in encodings], np.int64),
        }

    def embed(self, sentences: list[str]) -> NDArray[np.float32]:
        """A unit vector for each sentence: the direction of the mean of its tokens' states."""
        inputs = self.tokenize(sentences)
        (states,) = self.model.run(inputs)
        sums = states.sum(axis=1, where=inputs["attention_mask"][:, :, None] == 1)
        vectors: NDArray[np.float32] = sums / np.linalg.norm(sums, axis=1, keepdims=True)
        return vectors


def main() -> None:
    sentences = sys.argv[1:] or SENTENCES
    vectors = Embedder().embed(sentences)
    similarities = vectors @ vectors[0]
    for position in np.argsort(-similarities):
        print(f"{similarities[position]:6.3f}  {sentences[position]}")


if __name__ == "__main__":
    main()
