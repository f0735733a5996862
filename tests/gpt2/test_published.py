"""The published GPT-2, against what is known of it."""

import hashlib
import shutil
import subprocess
import sys

import pytest
import tflite_generate

from onnx_gpt2_tools.gpt2 import convert, generate, read
from onnx_gpt2_tools.storage.bits import same_bits

pytestmark = pytest.mark.interop
GPT2 = "openai-community/gpt2"
PROMPT = "Alan Turing theorized that computers would one day become"
# Greedy decoding by OpenAI's own code.
CONTINUATION = """262 749 3665 8217 319 262 5440 13 198 198 464 3644 318 257 4572 326 460 1620 3716 16765
11 290 340 460 1620 777 16765 287 257 835 326 318 845 2092 284 262 1692 3632 13 198"""
KNOWN = [int(token) for token in CONTINUATION.split()]
# Of OpenAI's 124M release.
SHA256 = {
    "checkpoint": "dd1b025d2e155283f5e300ce95bf6d5b6bc0f7fe010db73daa6975eb896ab9cb",
    "encoder.json": "196139668be63f3b5d6574427317ae82f612a97c5d1cdaf36ed2256dbf636783",
    "hparams.json": "d9d56e4121c427164e0c55c6f03c08e1daf9002b9b672825112d19097b680318",
    "model.ckpt.data-00000-of-00001": "2060c885360cc0cf41d7a6dbc4d24b5127aae20260c8b5ae521b5a6578407118",
    "model.ckpt.index": "71916f763f9746f9b2a06b12d91996cf1084ae008d0424543d39391c5f2dc687",
    "vocab.bpe": "1ce1664773c50f3e0cc8842619a93edc4624525b728b188a9e0be33b7726adc5",
}


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)  # pytest would keep the gigabytes


@pytest.mark.parametrize("engine", ["auto", "numpy"])
def test_the_hub_id_gives_the_known_tokens(engine):
    assert generate(GPT2, PROMPT, 40, engine=engine).token_ids == KNOWN


def test_around_every_format_to_openais_own_bytes_and_back(folder):
    source = convert(GPT2, "onnx", folder / "gpt2.onnx").path
    assert generate(source, PROMPT, 40).token_ids == KNOWN
    for kind in ("tfjs", "disco", "openai"):
        source = convert(source, kind, folder / kind, tokenizer=GPT2).path
    assert {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in source.iterdir()} == SHA256
    assert generate(source, PROMPT, 40).token_ids == KNOWN
    original, result = read(GPT2).weights, read(convert(source, "hf", folder / "hf").path).weights
    assert sum(same_bits(tensor.numpy(), result[name].numpy()) for name, tensor in original.items()) == 148


def test_tflite_gives_the_known_tokens_here_and_in_the_example(folder):
    model = convert(GPT2, "tflite", folder / "gpt2.tflite", length=64).path
    result = generate(model, PROMPT, 40)
    assert result.token_ids == KNOWN
    (folder / "tokenizer.json").write_bytes(read(GPT2).tokenizer["tokenizer.json"])
    command = [sys.executable, tflite_generate.__file__, model, folder / "tokenizer.json", PROMPT, "40"]
    assert subprocess.check_output(command, text=True) == f"{PROMPT}{result.text}\n"


def test_int8_stays_close_to_float(folder):
    conversion = convert(GPT2, "tflite", folder / "gpt2.tflite", length=32, int8=True)
    assert conversion.path.stat().st_size < 130e6
    assert conversion.int8_agreement > 0.88
