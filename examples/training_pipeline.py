"""Trains a tiny GPT-2 for a few steps, exports it from PyTorch, transforms it in memory and saves it.

pip install torch transformers onnxscript
python examples/training_pipeline.py OUT.onnx
"""

import sys

import torch
from transformers import GPT2Config, GPT2LMHeadModel

from onnx_gpt2_tools import transform


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids, attention_mask=attention_mask, use_cache=False).logits


torch.manual_seed(0)
config = GPT2Config(vocab_size=100, n_positions=64, n_embd=32, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0)
model = GPT2LMHeadModel(config)
optimiser = torch.optim.AdamW(model.parameters(), lr=1e-2)
ids = torch.arange(48).reshape(3, 16)
for _ in range(10):
    optimiser.zero_grad()
    model(ids, labels=ids).loss.backward()
    optimiser.step()

dims = {0: "batch", 1: "sequence"}
example = (ids, torch.ones_like(ids))
exported = torch.onnx.export(Logits(model).eval(), example, output_names=["logits"], dynamic_shapes=(dims, dims))

# A real batch is checked along with the generated feeds. A broken result raises MismatchError, and is never saved.
batch = {"input_ids": example[0].numpy(), "attention_mask": example[1].numpy()}
result = transform(exported.model, "opset23,cleanup,fuse", inputs=[batch])
result.save(sys.argv[1])
report = result.report
print(f"{report.before.nodes} nodes became {report.after.nodes}, with {report.after.ops['Attention']} Attention.")
