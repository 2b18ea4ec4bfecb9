"""Answers a question with a chat model in ChatML, such as SmolLM2-135M-Instruct.

    pip install tokenizers 'optimum-onnx[onnxruntime]'
    optimum-cli export onnx --model HuggingFaceTB/SmolLM2-135M-Instruct smollm2
    python examples/text_generation.py smollm2 "What is a barnacle?"

The folder holds model.onnx and tokenizer.json. ONNX Runtime's model builder writes one too.
"""

import sys
from pathlib import Path

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import sessile


def main(folder: Path, question: str) -> None:
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    decoder = sessile.Decoder(folder / "model.onnx")
    prompt = tokenizer.encode(f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n")
    stream = DecodeStream(skip_special_tokens=True)
    for token in decoder.generate(prompt.ids, stop=[tokenizer.token_to_id("<|im_end|>")]):
        print(stream.step(tokenizer, token) or "", end="", flush=True)
    print()


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), sys.argv[2])
