"""Puts published models for text, vision and speech into a folder, as their users export or download them.

python benchmarks/real_models.py FOLDER [NAME]...      (needs .ci/interop-setup, timm for DETR, and the
wheels of magika and basic-pitch for those two)
"""

import shutil
import sys
from functools import partial
from pathlib import Path

import torch
import transformers

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from exports import BATCH, TOKENS, export, export_decoder
from published import published

DOWNLOADED = ["minilm", "ocr-classifier", "ocr-detector", "ocr-reader", "piper", "silero"]


def pretrained(name, kind=transformers.AutoModel, **options):
    return kind.from_pretrained(name, dtype=torch.float32, **options)


def text_encoder(net, path, dynamo):
    inputs = {name: (torch.ones(2, 5, dtype=torch.long), TOKENS) for name in ("input_ids", "attention_mask")}
    export(net, lambda net, ids, mask: net(input_ids=ids, attention_mask=mask)[0], inputs, path, dynamo)


def t5_decoder(path):
    inputs = {
        "input_ids": (torch.ones(2, 5, dtype=torch.long), TOKENS),
        "encoder_hidden_states": (torch.randn(2, 7, 512), {0: "batch", 1: "source"}),
        "encoder_attention_mask": (torch.ones(2, 7, dtype=torch.long), {0: "batch", 1: "source"}),
    }

    def decode(net, ids, states, mask):
        return net(ids, encoder_hidden_states=states, encoder_attention_mask=mask, use_cache=False)[0]

    export(pretrained("google-t5/t5-small", attn_implementation="eager").decoder, decode, inputs, path, dynamo=True)


def dense(net, name, shape, path, dynamo=False, axes=BATCH):
    export(net, lambda net, x: net(x)[0], {name: (torch.randn(shape), axes)}, path, dynamo)


def image_model(name, path, dynamo=False, kind=transformers.AutoModel):
    dense(pretrained(name, kind), "pixel_values", (2, 3, 224, 224), path, dynamo)


def decoder(name, path, dynamo):
    export_decoder(pretrained(name, transformers.AutoModelForCausalLM), path, dynamo)


EXPORTED = {
    "gpt2": lambda path: decoder("openai-community/gpt2", path, dynamo=False),
    "smollm2": lambda path: decoder("HuggingFaceTB/SmolLM2-135M-Instruct", path, dynamo=True),
    "distilbert": lambda path: text_encoder(pretrained("distilbert/distilbert-base-uncased"), path, dynamo=True),
    "t5-encoder": lambda path: text_encoder(pretrained("google-t5/t5-small").encoder, path, dynamo=False),
    "t5-decoder": t5_decoder,
    "vit": lambda path: image_model("google/vit-base-patch16-224", path, kind=transformers.ViTForImageClassification),
    "dinov2": lambda path: image_model("facebook/dinov2-small", path, dynamo=True),
    "detr": lambda path: image_model("facebook/detr-resnet-50", path, kind=transformers.DetrForObjectDetection),
    "resnet50": lambda path: image_model("microsoft/resnet-50", path),
    "whisper-encoder": lambda path: dense(pretrained("openai/whisper-tiny").encoder, "features", (2, 80, 3000), path),
    "wav2vec2": lambda path: dense(
        pretrained("facebook/wav2vec2-base-960h"), "input_values", (2, 16000), path, axes={0: "batch", 1: "samples"}
    ),
}
# For commands.py, and left out of the work on the passes.
UNTUNED = {
    "bert-tiny": lambda path: text_encoder(pretrained("google/bert_uncased_L-2_H-128_A-2"), path, dynamo=False),
    "roberta": lambda path: text_encoder(pretrained("FacebookAI/roberta-base"), path, dynamo=False),
}
TINY_SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}


def tiny_llama(path, dynamo):
    config = transformers.LlamaConfig(vocab_size=100, num_key_value_heads=2, **TINY_SIZES)
    export_decoder(transformers.LlamaForCausalLM(config), path, dynamo)


def tiny_gpt2(path, dynamo):
    config = transformers.GPT2Config(vocab_size=100, n_embd=32, n_layer=2, n_head=4, use_cache=False)
    text_encoder(transformers.GPT2LMHeadModel(config), path, dynamo)


def tiny_vit(path, dynamo):
    config = transformers.ViTConfig(image_size=32, patch_size=8, num_labels=10, **TINY_SIZES)
    dense(transformers.ViTForImageClassification(config), "pixel_values", (2, 3, 32, 32), path, dynamo)


# For targets_models.py, with random weights.
TINY = {
    f"{make.__name__.replace('_', '-')}-{exporter}": partial(make, dynamo=exporter == "dynamo")
    for make in (tiny_llama, tiny_gpt2, tiny_vit)
    for exporter in ("script", "dynamo")
}

if __name__ == "__main__":
    torch.manual_seed(0)
    folder, *names = sys.argv[1:]
    for name in names or [*EXPORTED, *DOWNLOADED]:
        target = Path(folder, f"{name}.onnx")
        if make := (EXPORTED | UNTUNED | TINY).get(name):
            make(target)
        else:
            shutil.copyfile(published(name), target)
