"""Generate text from a fixed-length GPT-2, with nothing but LiteRT and a tokenizer.

onnx-gpt2 convert openai-community/gpt2 --to tflite --length 64 -o gpt2.tflite
python tflite_generate.py gpt2.tflite tokenizer.json "Alan Turing theorized that" 40
"""

import sys

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from tokenizers import Tokenizer


def generate(model_path: str, tokenizer_path: str, prompt: str, count: int = 40) -> str:
    tokenizer = Tokenizer.from_file(tokenizer_path)
    if hasattr(tokenizer, "compile"):  # a step that came with tokenizers 1.0
        tokenizer = tokenizer.compile()
    end_of_text = tokenizer.encode("<|endoftext|>").ids
    run = Interpreter(model_path=model_path, num_threads=2).get_signature_runner()
    length = run.get_input_details()["input_ids"]["shape"][1]

    tokens = tokenizer.encode(prompt).ids
    if not 0 < len(tokens) <= length:
        sys.exit(f"The prompt has {len(tokens)} tokens, and the model reads from 1 to {length}.")
    for _ in range(min(count, length - len(tokens) + 1)):
        padded = np.zeros((1, length), np.int32)  # padding on the right changes no earlier logits
        padded[0, : len(tokens)] = tokens
        logits = run(input_ids=padded)["logits"]
        token = int(logits[0, len(tokens) - 1].argmax())  # the row of the last real token, not the last row
        if [token] == end_of_text:
            break
        tokens.append(token)
    return tokenizer.decode(tokens)


if __name__ == "__main__":
    if len(sys.argv) not in (4, 5):
        sys.exit(__doc__)
    print(generate(*sys.argv[1:4], *map(int, sys.argv[4:])))
