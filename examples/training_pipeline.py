"""Trains a tiny GPT-2, exports it once, and keeps the export up to date and checked as training goes on.

pip install torch transformers onnxscript
python examples/training_pipeline.py OUT.onnx
"""

import sys

import torch
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel

from onnx_gpt2_tools import assert_equivalent, inject, inspect_model, transform

torch.manual_seed(0)
sizes = {"vocab_size": 100, "n_positions": 64, "n_embd": 32, "n_layer": 2, "n_head": 4}
model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, use_cache=False))
optimiser = torch.optim.AdamW(model.parameters(), lr=1e-2)
texts = [torch.arange(start, start + 16) for start in range(12)]
rows = [{"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids} for ids in texts]
loader = DataLoader(rows, batch_size=3, shuffle=True)


def train_one_epoch():
    model.train()
    for batch in loader:
        optimiser.zero_grad()
        model(**batch).loss.backward()
        optimiser.step()


train_one_epoch()
example = {name: tensor for name, tensor in next(iter(loader)).items() if name != "labels"}
free = {name: {0: "batch", 1: "sequence"} for name in example}
program = torch.onnx.export(model.eval(), kwargs=example, output_names=["logits"], dynamic_shapes=free, verbose=False)

# The export against the module that it came from: on the loader's batches, and at other batch sizes and lengths.
report = assert_equivalent(model, program, inputs=loader)
print(f"The export: {report.steps[0].checked}.")

# Newer weights go into the same graph, with no second export. The module may stay in training mode.
train_one_epoch()
updated = inject(program, model.state_dict())

# Each call takes what the last one gave. A broken result raises MismatchError, and is never saved.
result = transform(updated, "opset23,cleanup,fuse", inputs=loader)
assert_equivalent(model, result, inputs=loader)
result.save(sys.argv[1])
print(f"{result.report.before.nodes} nodes became {inspect_model(result)['nodes']}.")
