"""Each model is built for one length, so the same one built for another gives the right answers."""

import numpy as np
import pytest
from builders import assert_same_outputs, floats, model, ops, run

from onnx_gpt2_tools import InputError, MismatchError, RefusedError, protos, transform
from onnx_gpt2_tools.passes.interface.sizes import tables

TRACED = WIDTH = 8  # equal, so that a number which only equals the length is everywhere
ROWS = 12  # of the table of positions
POSITIONS = {
    "looked up": "pos = Gather(wpe, counted)",
    "sliced": "pos = Slice(wpe, nought, length, nought)",
    "measured": "n = Shape<start=1>(input_ids)  pos = Slice(wpe, nought, n, nought)",
    "folded": "pos = Identity(first_rows)",
    "none": "pos = Identity(types)",
}
MASKS = {
    "unsqueezed": "keys = Unsqueeze(attention_mask, one_two)",
    "expanded": "row = Unsqueeze(attention_mask, one_two)  keys = Expand(row, square)",
    "of queries too": """row = Unsqueeze(attention_mask, one_two)  column = Transpose<perm=[0, 1, 3, 2]>(row)
        keys = Mul(row, column)""",
    "by coordinates": "keys = GatherND(attention_mask, coordinates)",
    "by flat indices": "flat = Reshape(attention_mask, any)  keys = Gather(flat, flat_indices)",
}


def text_model(length=TRACED, positions="looked up", mask="unsqueezed", window=None, end="y = Identity(out)", batch=2):
    """With a `window`, it is causal. `mask` may be None."""
    reads_mask = f"{MASKS[mask]}  gone = Equal(keys, nought)" if mask else "gone = Identity(never)"
    mask_input = f", int64[{batch}, {length}] attention_mask" if mask else ""
    text = f"""(int64[{batch}, {length}] input_ids{mask_input}) => (float[?, ?, ?] y) {{
        words = Gather(wte, input_ids)  {POSITIONS[positions]}  placed = Add(words, pos)  h = Mul(placed, gains)
        split = Reshape(h, heads)  q = Transpose<perm=[0, 2, 1, 3]>(split)  k = Transpose<perm=[0, 2, 3, 1]>(split)
        raw = MatMul(q, k)  {reads_mask}  hidden = Or(gone, far)  scores = Where(hidden, low, raw)
        p = Softmax(scores)  mixed = MatMul(p, q)  back = Transpose<perm=[0, 2, 1, 3]>(mixed)
        rows = Reshape(back, merged)  dense = MatMul(rows, w)  out = Reshape(dense, whole)  {end} }}"""
    distances = np.subtract.outer(np.arange(length), np.arange(length))
    wpe = floats(ROWS, WIDTH, seed=1)
    weights = {
        "wte": floats(20, WIDTH) / 2,
        "wpe": wpe,
        "first_rows": wpe[:length],
        "types": np.broadcast_to(wpe[0], (batch, length, WIDTH)),
        "gains": np.arange(WIDTH, dtype=np.float32) / 8,
        "w": floats(WIDTH, WIDTH, seed=2),
        "per_place": floats(length, length),
        "counted": np.arange(length)[None],
        "far": np.array(False) if window is None else (distances < 0) | (distances >= window),
        "never": np.array(False),
        "low": np.float32(-1e9),
        "coordinates": np.moveaxis(np.indices((batch, length)), 0, -1)[:, None, None],
        "flat_indices": np.arange(batch * length).reshape(batch, 1, 1, length),
        "row_starts": np.arange(batch)[:, None] * length - 1,
        "heads": [batch, length, 2, WIDTH // 2],
        "merged": [batch * length, WIDTH],
        "whole": [batch, length, WIDTH],
        "square": [batch, 1, length, length],
        "length": [length],
        "last": [length - 1],
        "nought": [0],
        "one": [1],
        "one_two": [1, 2],
        "any": [-1],
    }
    return model(text, **{name: array for name, array in weights.items() if name in text})


def feed(length, mask=True, batch=2):
    ids = np.random.default_rng(length).integers(0, 20, (batch, length))
    real = np.ones((batch, length), np.int64)
    real[-1, length // 2 + 1 :] = 0
    return {"input_ids": ids} | ({"attention_mask": real} if mask else {})


def assert_right_at(freed, lengths, **parts):
    for length in lengths:
        given = feed(length, parts.get("mask", True), parts.get("batch", 2))
        assert_same_outputs(text_model(length, **parts), freed, given)


def assert_fails_at(freed, length, mask=True):
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        run(freed, feed(length, mask))


@pytest.mark.parametrize(
    ("positions", "mask", "longest"),
    [
        ("looked up", "by coordinates", ROWS),
        ("sliced", "by flat indices", ROWS),
        ("measured", "expanded", ROWS),
        ("folded", "unsqueezed", TRACED),
    ],
)
def test_it_takes_what_its_tables_hold_and_no_more(positions, mask, longest):
    result = transform(text_model(positions=positions, mask=mask), "dynamic-length")
    assert_right_at(result.model, [1, 3, longest], positions=positions, mask=mask)
    assert_fails_at(result.model, longest + 1)
    [step] = result.report.steps
    assert f"up to {longest} tokens" in step.notes[0]
    assert (step.coverage.other_sizes, result.report.reservation) == ("compared", None)
    assert [protos.dims(info.type)[1] for info in (*result.model.graph.input, *result.model.graph.output)] == [
        "sequence"
    ] * 3


def test_a_constant_that_is_the_same_for_all_tokens_sets_no_limit():
    assert_right_at(transform(text_model(positions="none"), "dynamic-length").model, [2, 40], positions="none")


def test_padded_tokens_that_see_no_token_raise_no_alarm():
    freed = transform(text_model(mask="of queries too"), "dynamic-length,optimize").model
    assert_right_at(freed, [1, 5, ROWS], mask="of queries too")


def test_a_stored_mask_may_be_the_start_of_a_sliding_window():
    parts = {"mask": None, "window": TRACED + 1}
    result = transform(text_model(**parts), "dynamic-length")
    assert result.report.steps[0].coverage.other_sizes == "compared"  # on prefixes
    assert_right_at(result.model, [1, 5], **parts)
    assert_fails_at(result.model, ROWS, mask=False)


def test_a_causal_mask_is_extended_on_request():
    parts = {"mask": None, "window": 1000}
    assert_right_at(transform(text_model(**parts), "dynamic-length:extend-masks=true").model, [1, ROWS], **parts)
    narrow = transform(text_model(mask=None, window=3), "dynamic-length:extend-masks=true").model
    assert_fails_at(narrow, TRACED + 1, mask=False)


def test_the_last_real_token_by_a_flat_index():
    end = "counts = ReduceSum(attention_mask, one)  places = Add(counts, row_starts)  y = Gather(dense, places)"
    freed = transform(text_model(end=end), "dynamic-length").model
    assert_right_at(freed, [1, 5], end=end)
    assert_fails_at(freed, TRACED + 1)


def test_tokens_that_are_written_one_place_on():
    def shifting(length):
        text = f"""(int64[1, {length}] input_ids) => (float[1, {length}, 4] y) {{
            early = Slice(input_ids, nought, minus_one, one)  shifted = ScatterND(blank, places, early)
            y = Gather(wte, shifted) }}"""
        places = np.moveaxis(np.indices((1, length - 1)), 0, -1) + np.array([0, 1])
        blank = np.zeros((1, length), np.int64)
        return model(text, wte=floats(20, 4), places=places, blank=blank, nought=[0], minus_one=[-1], one=[1])

    freed = transform(shifting(TRACED), "dynamic-length").model
    for length in (2, 20):
        assert_same_outputs(shifting(length), freed, feed(length, mask=False, batch=1))


def test_without_a_mask_an_encoder_is_only_run():
    parts = {"mask": None, "end": "y = Gather<axis=1>(out, last)"}
    result = transform(text_model(**parts), "dynamic-length")
    assert result.report.steps[0].coverage.other_sizes == "only run"
    assert_right_at(result.model, [3, ROWS], **parts)


@pytest.mark.parametrize(
    "passes",
    [
        "dynamic-batch,dynamic-length",
        "dynamic-length,dynamic-batch,optimize",
        "dynamic-length,dynamic-batch,skip-padding",
    ],
)
def test_with_other_passes(passes):
    freed = transform(text_model(mask="by coordinates"), passes).model
    given = feed(5, batch=3)
    is_real = given["attention_mask"] == 1
    np.testing.assert_allclose(run(freed, given)[0][is_real], run(text_model(5, batch=3), given)[0][is_real], atol=2e-5)
    assert_fails_at(freed, ROWS + 1)


def test_with_a_cache():
    cached = transform(text_model(mask=None, window=1000), "dynamic-length,add-cache").model
    ids = feed(6)["input_ids"]
    names = [info.name for info in cached.graph.input[1:]]
    empty = dict.fromkeys(names, np.zeros((2, 2, 0, WIDTH // 2), np.float32))
    _, *caches = run(cached, {"input_ids": ids[:, :5]} | empty)
    [whole] = run(text_model(6, mask=None, window=1000), {"input_ids": ids})
    [last, *_] = run(cached, {"input_ids": ids[:, 5:]} | dict(zip(names, caches)))
    np.testing.assert_allclose(last, whole[:, 5:], atol=2e-5)


def test_another_text_that_is_as_long_stays_fixed():
    text = """(int64[1, 8] input_ids, int64[1, 8] decoder_input_ids) => (float[1, 8, 8] y) {
        source = Gather(wte, input_ids)  target = Gather(wte, decoder_input_ids)
        keys = Transpose<perm=[0, 2, 1]>(source)  scores = MatMul(target, keys)  y = MatMul(scores, source) }"""
    freed = transform(model(text, wte=floats(20, 8)), "dynamic-length:dim=source").model
    assert [protos.dims(info.type) for info in freed.graph.input] == [[1, "source"], [1, 8]]
    both = transform(freed, "dynamic-length:inputs=decoder_input_ids:dim=target").model
    assert protos.dims(both.graph.output[0].type) == [1, "target", 8]


def test_the_users_padded_texts_are_tried_without_their_padding():
    given = feed(TRACED)
    given["attention_mask"][:, 6:] = 0
    report = transform(text_model(), "dynamic-length", inputs=given, only_inputs=True).report
    assert "int64[2, 6]" in [tried.inputs["input_ids"] for tried in report.feeds if not tried.rejected]


@pytest.mark.parametrize(
    ("end", "says"),
    [
        ("y = MatMul(per_place, out)", "MatMul node 'y' has a weight for each place"),
        ("y = ReduceMean<axes=[1]>(out)", "depend on the padding, which ReduceMean node 'y' takes in"),
        ("y = Slice(out, nought, last, one)", "Slice node 'y' takes places 0 to 7 of 8"),
    ],
)
def test_refusals_name_the_node(end, says):
    with pytest.raises(RefusedError, match=says):
        transform(text_model(end=end), "dynamic-length")


def test_the_verifier_catches_a_table_that_is_cut_at_the_wrong_end(monkeypatch):
    def last_rows(table, extents, sizer):
        [(axis, extent)] = extents.items()
        length = sizer.extent(extent)
        return sizer.op.Gather(table, sizer.op.Sub(sizer.arange(length), length), axis=axis)

    monkeypatch.setattr(tables, "_cut", last_rows)
    with pytest.raises(MismatchError, match="output 'y' differs"):
        transform(text_model(positions="folded"), "dynamic-length")


def test_the_verifier_catches_a_run_past_the_end_of_a_table(monkeypatch):
    def rows_over_again(table, extents, sizer):
        [(axis, extent)] = extents.items()
        return sizer.op.Gather(table, sizer.op.Mod(sizer.arange(sizer.extent(extent)), TRACED), axis=axis)

    monkeypatch.setattr(tables, "_cut", rows_over_again)
    with pytest.raises(MismatchError, match="runs on more than 8 tokens"):
        transform(text_model(positions="folded"), "dynamic-length")


def test_a_model_that_takes_any_length_is_left_alone():
    freed = transform(text_model(), "dynamic-length", verify=False).model
    again = transform(freed, "dynamic-length")
    assert again.report.steps[0].notes == ["it takes any length already"]
    assert ops(again.model) == ops(freed)


def test_a_length_that_is_only_declared_free():
    baked = text_model()
    for info in baked.graph.input:
        info.type.tensor_type.shape.dim[1].dim_param = "sequence"
    with pytest.raises(RefusedError, match="pin that with static-shapes"):
        transform(baked, "dynamic-length", verify=False)
    assert_right_at(transform(baked, f"static-shapes:sequence={TRACED},dynamic-length").model, [3])


@pytest.mark.parametrize(
    ("options", "says"),
    [("dim=12", "not a name"), ("inputs=input_id", "no input 'input_id'"), ("inputs=input_ids.2", "no axis 2")],
)
def test_bad_options(options, says):
    with pytest.raises(InputError, match=says):
        transform(text_model(), f"dynamic-length:{options}", verify=False)


def test_unsuitable_models():
    with pytest.raises(RefusedError, match="Use dynamic-size"):
        transform(model("(float[1, 8] x) => (float[1, 8] y) { y = Relu(x) }"), "dynamic-length", verify=False)
    with pytest.raises(RefusedError, match="Export it at a larger size"):
        transform(text_model(1, batch=1), "dynamic-length", verify=False)


@pytest.mark.interop
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("family", "dynamo"), [("roberta", False), ("gpt2", False), ("llama", True)])
def test_exports_of_transformers(family, dynamo, tmp_path):
    import torch
    import transformers
    from exports import export

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.AutoConfig.for_model(family, vocab_size=20, initializer_range=0.3, use_cache=False, **sizes)
    net = transformers.AutoModel.from_config(config).eval()

    def call(net, ids, mask):
        return net(input_ids=ids, attention_mask=mask)[0]

    inputs = {name: (torch.from_numpy(array), {}) for name, array in feed(16).items()}
    path = export(net, call, inputs, tmp_path / "static.onnx", dynamo)
    for passes in ("dynamic-length,dynamic-batch", "optimize,dynamic-batch,dynamic-length"):
        given = feed(5, batch=3)
        expected = call(net, *map(torch.from_numpy, given.values())).detach().numpy()
        np.testing.assert_allclose(run(transform(path, passes).model, given)[0], expected, atol=1e-4)
