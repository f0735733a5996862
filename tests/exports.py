"""Exports PyTorch models with either exporter, for the interop tests and the benchmarks."""

import torch
import transformers

BATCH, TOKENS = {0: "batch"}, {0: "batch", 1: "sequence"}


class _Called(torch.nn.Module):
    def __init__(self, net, call):
        super().__init__()
        self.net, self.call = net, call

    def forward(self, *inputs):
        return self.call(self.net, *inputs)


def export(net, call, inputs, path, dynamo, outputs=("output",)):
    """`inputs` gives an example and the free axes of each, and `call(net, *inputs)` runs the model."""
    examples, axes = zip(*inputs.values())
    if dynamo:
        free = {"dynamic_shapes": (tuple(dict.fromkeys(own, torch.export.Dim.DYNAMIC) for own in axes),)}
    else:
        free = {"dynamic_axes": dict(zip(inputs, axes)), "opset_version": 14}
    names = {"input_names": list(inputs), "output_names": list(outputs)}
    torch.onnx.export(_Called(net, call).eval(), examples, path, dynamo=dynamo, verbose=False, **names, **free)
    return path


def _decode(net, ids, mask, positions, *past):
    cache = transformers.DynamicCache()
    for layer in range(len(past) // 2):
        cache.update(past[2 * layer], past[2 * layer + 1], layer)
    logits = net(ids, attention_mask=mask, position_ids=positions, past_key_values=cache, use_cache=True).logits
    return logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))


def export_decoder(net, path, dynamo):
    """With Optimum's interface for the cache."""
    with torch.no_grad():
        _, *caches = _decode(net.eval(), torch.ones(2, 3, dtype=torch.long), None, None)
    names = [f"{layer}.{part}" for layer in range(len(caches) // 2) for part in ("key", "value")]
    inputs = {
        "input_ids": (torch.ones(2, 5, dtype=torch.long), TOKENS),
        "attention_mask": (torch.ones(2, 8, dtype=torch.long), {0: "batch", 1: "total"}),
        "position_ids": (torch.ones(2, 5, dtype=torch.long), TOKENS),
    }
    inputs |= {f"past_key_values.{name}": (cache, {0: "batch", 2: "past"}) for name, cache in zip(names, caches)}
    return export(net, _decode, inputs, path, dynamo, ["logits", *(f"present.{name}" for name in names)])
