"""Real modules, and what PyTorch's two exporters make of them."""

import copy
import io
import random

import numpy as np
import pytest

from onnx_gpt2_tools import InputError, MismatchError, RefusedError, assert_equivalent, inject, transform

pytestmark = [pytest.mark.interop, pytest.mark.filterwarnings("ignore")]
FREE = {0: "batch", 1: "length"}


@pytest.fixture(scope="module")
def torch():
    import torch

    torch.manual_seed(0)
    return torch


def traced(torch, module, *example, names=("x",), **options):
    """By TorchScript's exporter, which is the quicker by far."""
    file = io.BytesIO()
    axes = dict.fromkeys(names, FREE)
    torch.onnx.export(module, example, file, dynamo=False, input_names=list(names), dynamic_axes=axes, **options)
    return file.getvalue()


def trained(torch, module):
    """A copy in which every parameter has moved."""
    moved = copy.deepcopy(module)
    for parameter in moved.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return moved


@pytest.fixture(scope="module")
def tied(torch):
    class Tied(torch.nn.Module):
        def __init__(self):
            super().__init__()
            nn = torch.nn
            self.table = nn.Embedding(50, 16)
            self.body = nn.Sequential(
                nn.Linear(16, 16), nn.LayerNorm(16), nn.Dropout(), nn.Linear(16, 16), nn.LayerNorm(16)
            )
            self.head = nn.Linear(16, 50, bias=False)
            self.head.weight = self.table.weight
            self.register_buffer("scale", torch.rand(16))

        def forward(self, input_ids, temperature=None, attention_mask=None):
            states = self.body(self.table(input_ids) * self.scale) * attention_mask[..., None]
            return {"states": states, "logits": self.head(states)}

    return Tied().eval()


@pytest.fixture(scope="module")
def program(torch, tied):
    ids = torch.randint(50, (2, 6))
    module = trained(torch, tied)
    options = {"input_names": ["ids", "mask"], "dynamic_shapes": (FREE, FREE), "verbose": False}
    return module, torch.onnx.export(module, (ids,), kwargs={"attention_mask": (ids > 5).long()}, **options)


@pytest.fixture(scope="module")
def script(torch, tied):
    """Of the untrained module, whose two norms are still equal."""
    ids = torch.randint(50, (2, 6))
    return traced(torch, tied, ids, None, (ids > 5).long(), names=("input_ids", "attention_mask"))


def test_a_program_with_other_names_and_a_loader(torch, program):
    from transformers import BatchEncoding

    module, exported = program
    batches = [
        BatchEncoding({"attention_mask": torch.ones(3, n), "input_ids": torch.randint(50, (3, n))}) for n in (4, 9)
    ]
    report = assert_equivalent(module, transform(exported, "optimize"), inputs=iter(batches))
    assert report.feeds[1].inputs == {"mask": "int64[3, 9]", "ids": "int64[3, 9]"}
    with pytest.raises(MismatchError):
        assert_equivalent(trained(torch, module), exported)


def test_an_export_that_baked_in_its_traced_length(torch):
    class Mean(torch.nn.Module):
        def forward(self, x):
            return x.sum(1) / int(x.shape[1])

    with pytest.raises(MismatchError, match=r"(?s)differs.*\[1, 16, 4\].*baked in a length"):
        assert_equivalent(Mean(), traced(torch, Mean(), torch.randn(2, 16, 4)))


@pytest.mark.parametrize("wrap", ["module", "function", "arrays", "script"])
def test_training_goes_on_as_if_nothing_had_happened(torch, wrap):
    nn = torch.nn
    module = nn.Sequential(nn.Linear(4, 4), nn.Flatten(0, 1), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 2))
    module(torch.randn(2, 3, 4)).sum().backward()
    pending = module(torch.randn(2, 3, 4)).sum()
    exported = traced(torch, copy.deepcopy(module).eval(), torch.randn(2, 3, 4))
    module[0].eval()
    holder = [module]
    reference = {
        "module": module,
        "function": lambda x: holder[0](x),
        "arrays": lambda x: module(torch.from_numpy(x)).numpy(),
        "script": torch.jit.script(module),
    }[wrap]
    loader = torch.utils.data.DataLoader(
        torch.utils.data.TensorDataset(torch.randn(8, 5, 4), torch.arange(8)), 4, shuffle=True
    )

    def state():
        tensors = [*module.state_dict().values(), *(each.grad for each in module.parameters()), torch.get_rng_state()]
        watched = reference if wrap == "script" else module
        return [each.tolist() for each in tensors], [part.training for part in watched.modules()], random.getstate()

    before = state()
    assert_equivalent(reference, exported, inputs=loader)
    assert state() == before
    pending.backward()


def test_a_table_that_grows_is_put_back_with_its_length(torch):
    class Growing(torch.nn.Module):
        def forward(self, x):
            if x.shape[1] > getattr(self, "length", 0):
                self.length = x.shape[1]
                self.register_buffer("table", torch.zeros(self.length))
            return x + self.table[: x.shape[1]]

    module = Growing()
    assert_equivalent(module, traced(torch, torch.nn.Identity(), torch.randn(2, 3)))
    assert not hasattr(module, "length") and not module.state_dict()


def test_a_transformers_model_as_it_is(torch):
    import transformers

    config = transformers.BertConfig(
        vocab_size=60, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16
    )
    bert = transformers.BertModel(config)

    class Wrapped(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = bert

        def forward(self, ids, mask):
            return self.inner(ids, attention_mask=mask).last_hidden_state

    ids = torch.randint(60, (2, 6))
    exported = traced(torch, Wrapped().eval(), ids, (ids > 9).long(), names=("input_ids", "attention_mask"))
    notes = assert_equivalent(bert.train(), exported).steps[0].notes
    assert "input_ids [1 to 67, 1 to 512]" in notes[-2] and "pooler_output" in notes[-1]
    assert "inner.pooler.dense.weight" in inject(exported, trained(torch, bert)).unplaced


def test_a_state_dict_reaches_transposed_and_tied_weights(torch, program):
    module, exported = program
    later = trained(torch, module).bfloat16().float()
    halves = copy.deepcopy(later).bfloat16().state_dict()
    wrapped = torch.nn.DataParallel(later).state_dict()
    for weights in (later.state_dict(), later.state_dict(keep_vars=True), halves, wrapped):
        assert_equivalent(later, inject(exported, weights))


def test_a_module_reaches_anonymous_and_shared_weights(torch, tied, script, tmp_path):
    later = trained(torch, tied)
    with pytest.raises(InputError, match=r"(?s)'body.0.weight' is not in the model.*Give the module itself"):
        inject(script, later.state_dict(), tmp_path / "out.onnx")
    assert not (tmp_path / "out.onnx").exists()
    injection = inject(script, later, tmp_path / "out.onnx")
    assert (injection.left, injection.unplaced) == ([], [])
    assert_equivalent(later, tmp_path / "out.onnx")


def test_a_tied_head_follows_its_table_and_frozen_layers_are_found(torch, tied, script):
    later = copy.deepcopy(tied)
    later.table.weight.data += torch.randn(50, 16)
    for weights in ({"table.weight": later.table.weight}, later.state_dict()):
        assert_equivalent(later, inject(script, weights))
    with pytest.raises(RefusedError, match="would change with it"):
        inject(script, {"body.1.weight": torch.rand(16)})


def test_folded_weights_are_never_left_stale(torch):
    class Folded(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.randn(4, 4))
            self.conv = torch.nn.Conv1d(4, 4, 1)
            self.norm = torch.nn.BatchNorm1d(4)

        def forward(self, x):
            return self.norm(self.conv((x @ (3 * self.weight).T + self.weight[0]).transpose(1, 2)))

    module = trained(torch, Folded().eval())
    later = trained(torch, module)
    example = torch.randn(2, 5, 4)
    exported = torch.onnx.export(module, (example,), optimize=False, verbose=False)
    assert_equivalent(later, inject(exported, later.state_dict()))
    exported.optimize()
    for source in (exported, traced(torch, module, example)):
        for weights in (later, later.state_dict(), {"conv.weight": later.conv.weight}):
            with pytest.raises((InputError, RefusedError), match="optimize=False"):
                inject(source, weights)


def test_half_precision_modules(torch):
    module = torch.nn.Linear(4, 3).half()
    exported = traced(torch, module, torch.randn(2, 5, 4).half())
    assert np.isfinite(assert_equivalent(module, exported).steps[0].largest_error)


def test_an_export_from_before_training_whose_weights_were_merged(torch):
    class Fresh(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norms = torch.nn.Sequential(torch.nn.LayerNorm(4), torch.nn.Tanh(), torch.nn.LayerNorm(4))
            self.gain = torch.nn.Parameter(torch.tensor(2.0))

        def forward(self, x):
            return self.norms(x * self.gain + 2.0)

    module = Fresh().eval()
    exported = torch.onnx.export(module, (torch.randn(2, 4),), verbose=False)
    later = trained(torch, module)
    with pytest.raises(RefusedError, match="an equal constant too"):
        inject(exported, later.state_dict())
    later.gain.data.fill_(2.0)
    assert_equivalent(later, inject(exported, later.state_dict()))
