"""Generation and scoring, against a whole forward pass for each token."""

import json
import math

import numpy as np
import pytest
import tflite_generate
from click.testing import CliRunner
from gpt2 import tiny
from gpt2 import variations as v
from onnx import TensorProto

from onnx_gpt2_tools import InputError, RefusedError
from onnx_gpt2_tools.cli import cli
from onnx_gpt2_tools.gpt2 import LanguageModel, convert, generate, hellaswag, load, read
from onnx_gpt2_tools.gpt2.compiled import CompiledForGreedy
from onnx_gpt2_tools.gpt2.engines import Engine, Limits
from onnx_gpt2_tools.gpt2.generation import Sampling
from onnx_gpt2_tools.gpt2.hellaswag_rows import RULES, Question, Row
from onnx_gpt2_tools.gpt2.reference import ACTIVATE, NumPyGPT2, erf, softmax
from onnx_gpt2_tools.gpt2.scoring import losses
from onnx_gpt2_tools.storage import repositories

PROMPT = "in the sea"
INT32 = dict.fromkeys(("input_ids", "position_ids"), TensorProto.INT32)
FILES = {
    "cache": ("cached",),
    "no cache": ("plain",),
    "opset 11, ids alone": ("old", v.ids_alone),
    "int32 and a float mask": ("cached", v.typed(**INT32, attention_mask=TensorProto.FLOAT)),
    "stacked cache": ("cached", v.stacked_cache),
    "cache, batch of one": ("cached", v.fixed(batch_size=1)),
    "cache, batch of three": ("cached", v.stacked_cache, v.fixed(batch_size=3)),
    "pinned mask": ("plain", v.fixed("attention_mask", batch_size=1)),
    "fixed length": ("plain", v.ids_alone, v.fixed(batch_size=3, sequence_length=24)),
    "fixed length, empty cache": ("cached", v.fixed(sequence_length=24, past_sequence_length=0)),
    "fixed length and cache": ("cached", v.fixed(sequence_length=24, past_sequence_length=5)),
    "a token at a time": ("cached", v.fixed(sequence_length=1)),
    "a token at a time, fixed cache": ("cached", v.fixed(batch_size=1, sequence_length=1, past_sequence_length=30)),
    "two branches": ("cached", v.two_branches),
}


@pytest.fixture(scope="module")
def tflite(hf):
    return convert(hf, "tflite", hf.with_name("m.tflite"), length=24).path


@pytest.fixture(scope="module", params=["auto", "numpy", "tflite", *FILES])
def model(request, hf, graphs, tflite, tmp_path_factory):
    if request.param not in FILES:
        return load(tflite, hf) if request.param == "tflite" else load(hf, engine=request.param)
    start, *edits = FILES[request.param]
    return load(v.varied(graphs[start], tmp_path_factory.mktemp("varied") / "m.onnx", *edits), hf)


@pytest.fixture(scope="module")
def logits(hf):
    reference = NumPyGPT2(read(hf))
    return lambda tokens: reference.logits(np.array([tokens]))[0]


def scripted(hf, text, then=()):
    """A model that says `text`, whatever it is asked."""
    real = load(hf, engine="numpy")
    script = iter([*real.tokenizer.encode(text), *then])

    class Scripted(Engine):
        ending_logits = None

        def next_logits(self, tokens, cache):
            return np.eye(len(tiny.VOCABULARY))[next(script)], None

    return LanguageModel(lambda _: Scripted(), Limits(len(tiny.VOCABULARY), None), real.tokenizer, real.stop_tokens)


def test_every_calling_convention_generates_the_same(model, logits):
    tokens, cache = model.tokenizer.encode(PROMPT), None
    for _ in range(10):
        got, cache = model.engine(False).next_logits(tokens, cache)
        np.testing.assert_allclose(got, logits(tokens)[-1], atol=1e-4)
        tokens.append(int(got.argmax()))
    assert generate(model, PROMPT, 10).token_ids == tokens[-10:]


def test_every_calling_convention_scores_the_same(model, logits):
    random = np.random.default_rng(0)
    for longest in (1, 2, 3, 6, 6, 6):
        context = random.integers(3, size=random.integers(1, 8)).tolist()
        endings = [random.integers(3, size=random.integers(longest + 1)).tolist() for _ in range(4)]
        chances = [
            softmax(logits(context + ending))[len(context) - 1 :][range(len(ending)), ending] for ending in endings
        ]
        wanted = [-np.log(chance).sum() if len(chance) else math.inf for chance in chances]
        np.testing.assert_allclose(losses(model.engine(False), Question(context, endings, [])), wanted, atol=1e-3)


@pytest.mark.parametrize("seed", range(6))
def test_the_int8_shortlist_never_loses_the_likeliest_token(tmp_path, seed):
    random = np.random.default_rng(seed)
    weights = tiny.arrays(1, [4, 16, 128][seed % 3], vocabulary=3000, seed=seed)
    # Near twins, which int8 cannot tell apart, in rows and columns of very different sizes.
    table = weights["wte.weight"] * random.lognormal(size=(3000, 1))
    weights["wte.weight"][:] = np.repeat(table[:300], 10, axis=0) + 1e-3 * table
    weights["ln_f.weight"] *= random.lognormal(sigma=2, size=weights["ln_f.weight"].shape)
    model = read(tiny.write_hf(tmp_path / "hf", weights))
    engine, reference, kept = CompiledForGreedy(model), NumPyGPT2(model), []
    for tokens in random.integers(3000, size=(60, 1, 3)):
        got, wanted = engine.next_logits(tokens[0].tolist(), None)[0], reference.logits(tokens)[0, -1]
        kept.append(shortlist := np.isfinite(got))
        assert shortlist[wanted.argmax()]
        np.testing.assert_allclose(got[shortlist], wanted[shortlist], rtol=1e-4)
    assert np.mean(kept) < 0.1


def test_the_reference_stays_in_float32(logits):
    x = np.linspace(-6, 6, 1001, dtype=np.float32)
    assert {logits([1, 2]).dtype, *(activate(x).dtype for activate in ACTIVATE.values())} == {np.dtype(np.float32)}
    np.testing.assert_allclose(erf(x), [math.erf(value) for value in x], atol=1e-6)


def test_last_token_logits_generate_but_do_not_score(tmp_path, hf, graphs):
    model = load(v.varied(graphs["cached"], tmp_path / "m.onnx", v.last_token), hf)
    assert generate(model, PROMPT, 5).token_ids == generate(hf, PROMPT, 5).token_ids
    with pytest.raises(RefusedError, match="last token alone"):
        hellaswag(model, tiny.write_rows(tmp_path / "rows.jsonl", tiny.rows()))


@pytest.mark.parametrize(
    ("start", "edit", "remedy"),
    [
        ("plain", v.no_head, "no language-model head.*convert"),
        ("plain", v.dropout("Dropout"), "training mode.*dropout,strip-dropout"),
        ("old", v.dropout("TrainableDropout"), "training mode.*dropout,strip-dropout"),
    ],
)
def test_a_model_that_cannot_generate_gets_its_remedy(tmp_path, hf, graphs, start, edit, remedy):
    with pytest.raises(RefusedError, match=remedy):
        generate(v.varied(graphs[start], tmp_path / "m.onnx", edit), PROMPT, tokenizer=hf)


def test_a_prompt_that_does_not_fit(hf, graphs, tflite):
    model = load(tflite, hf)
    assert len(generate(model, "x" * 20).token_ids) == 5
    with pytest.raises(InputError, match=r"-n 5 or less.*--length 26"):
        generate(model, "x" * 20, 6)
    for source, context in ((model, 24), (hf, 48), (graphs["cached"], 48)):
        with pytest.raises(InputError, match=f"49 tokens.*at most {context}. Shorten"):
            generate(source, "x" * 49, 1, tokenizer=hf)


def test_a_split_character_is_streamed_whole_and_the_text_ends(hf):
    pieces = []
    result = generate(scripted(hf, f"é🙂x{tiny.END}y"), "", 20, stream=pieces.append)
    assert (pieces, result.text, len(result.token_ids), result.stop_reason) == (
        ["é", "🙂", "x"],
        "é🙂x",
        7,
        "end_of_text",
    )
    pieces.clear()
    assert generate(scripted(hf, "a🙂"), "b", 3, stream=pieces.append).text == "".join(pieces) == "a\ufffd"


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({}, [0, 1, 0, 0]),
        ({"temperature": 0, "top_k": 3}, [0, 1, 0, 0]),
        ({"temperature": 1e-320}, [0, 1, 0, 0]),
        ({"temperature": 1}, [0.1, 0.4, 0.2, 0.3]),
        ({"temperature": 0.5}, [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
        ({"top_k": 2}, [0, 4 / 7, 0, 3 / 7]),
        ({"top_p": 0.75}, [0, 4 / 9, 2 / 9, 3 / 9]),
    ],
)
def test_sampling_draws_from_the_right_distribution(options, wanted):
    random, sampling = np.random.default_rng(0), Sampling(**options)
    draws = [sampling.choose(np.log(np.float32([0.1, 0.4, 0.2, 0.3])), random) for _ in range(3000)]
    np.testing.assert_allclose(np.bincount(draws, minlength=4) / 3000, wanted, rtol=0.2)


def test_a_seed_repeats(hf):
    first, again, other = (generate(hf, PROMPT, 9, temperature=1, seed=seed).token_ids for seed in (1, 1, 2))
    assert first == again != other


def test_where_the_tokenizer_comes_from(tmp_path, hf, graphs, monkeypatch):
    monkeypatch.setattr(repositories, "download", lambda repo, _: {"openai-community/gpt2": hf}[repo])
    with pytest.raises(InputError, match=r"261 tokens are not GPT-2's.*--tokenizer"):
        load(graphs["plain"])
    padded = tiny.write_hf(tmp_path / "padded", tiny.arrays(1, 4, vocabulary=50304), tokenizer=False)
    assert load(padded).tokenizer.encode(" the") == [tiny.VOCABULARY.index("Ġthe")]
    with pytest.raises(InputError, match="but the model only 100"):
        load(tiny.write_hf(tmp_path / "narrow", tiny.arrays(vocabulary=100)))


def test_generate_command(hf, monkeypatch):
    run = CliRunner().invoke
    result = json.loads(run(cli, ["generate", str(hf), PROMPT, "-n", "5", "--json"]).stdout)
    assert result["token_ids"] == generate(hf, PROMPT, 5).token_ids
    assert result["tokens_per_second"] > 0
    assert run(cli, ["generate", str(hf), PROMPT, "--top-p", "2"]).exit_code == 2
    model = scripted(hf, f"\x1b[2J[red]\tx\r{tiny.END}")
    monkeypatch.setattr("onnx_gpt2_tools.gpt2.load", lambda *_: model)
    assert run(cli, ["generate", "any", PROMPT]).stdout == "\\x1b[2J[red]\tx\\r\n"


def test_the_litert_example(tmp_path, hf, tflite):
    path = str(tiny.write_tokenizer_json(tmp_path / "tokenizer.json"))
    assert tflite_generate.generate(str(tflite), path, PROMPT, 9) == PROMPT + generate(hf, PROMPT, 9).text


def test_the_three_rules(tmp_path):
    fields = {"activity_label": "Art", "ctx_a": "[header] How [title] Go", "ctx_b": "a MAN", "ctx": "x" * 124}
    row = Row(tmp_path, 1, fields | {"endings": [" sits [step] up ", "b", "cdefg", "h"]})
    made = {name: rule(row, lambda text: [*text]) for name, rule in RULES.items()}
    found = {name: ("".join(q.context), "|".join(map("".join, q.endings)), q.lengths) for name, q in made.items()}
    assert found == {
        "lm-eval": ("Art: How. Go A man", " sits up| b| cdefg| h", [7, 1, 5, 1]),
        "llm.c": ("x" * 124, "  sits [step] up | b| cdefg| h", [17, 2, 6, 2]),
        "disco": ("x" * 124, "  si| b| cde| h", [4, 2, 4, 2]),
    }


def test_scores_and_both_forms_of_the_data(tmp_path, hf):
    model, rows = load(hf), tiny.rows(12)
    score = hellaswag(model, tiny.write_rows(tmp_path / "a.jsonl", rows), "llm.c")
    questions = [RULES["llm.c"](Row(tmp_path, 1, row), model.tokenizer.encode) for row in rows]
    summed = np.array([losses(model.engine(False), question) for question in questions])
    right = (summed / [question.lengths for question in questions]).argmin(1) == score.labels
    assert score.raw_choices == summed.argmin(1).tolist() != score.choices
    assert score.to_dict()["acc_norm"] == right.mean()
    assert score.to_dict()["acc_norm_stderr"] == pytest.approx(right.std(ddof=1) / math.sqrt(12))
    text = "\r\n".join(json.dumps(row | {"label": str(row["label"])}) for row in rows)
    (tmp_path / "b.jsonl").write_bytes(text.encode("utf-8-sig"))
    other = hellaswag(model, tmp_path / "b.jsonl", "llm.c", 5)
    assert (other.labels, other.choices) == (score.labels[:5], score.choices[:5])


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ({"label": ""}, "no label"),
        ({"label": 4}, "from 0 to 3"),
        ({"endings": ["a"]}, "four texts"),
        ({"ctx_a": None}, "'ctx_a' should be text"),
        ({"ctx_a": "\ud800"}, "cannot be tokenised"),
        ({"ctx_a": "x" * 50}, "at most 48"),
    ],
)
def test_a_bad_row_is_named_before_any_is_scored(tmp_path, hf, change, says):
    first, second = tiny.rows(2)
    with pytest.raises(InputError, match=f"line 2: .*{says}"):
        hellaswag(hf, tiny.write_rows(tmp_path / "rows.jsonl", [first, second | change]), progress=pytest.fail)


@pytest.mark.parametrize(("indent", "encoding"), [(None, "utf-8"), (2, "utf-8-sig")])
def test_rows_in_one_json_array(tmp_path, hf, indent, encoding):
    model, rows, path = load(hf), tiny.rows(6), tmp_path / "rows.json"
    path.write_text("\n" + json.dumps(rows, indent=indent), encoding)
    score, expected = (hellaswag(model, data, limit=5) for data in (path, tiny.write_rows(tmp_path / "a.jsonl", rows)))
    assert (score.lines, score.labels, score.choices) == ([1, 2, 3, 4, 5], expected.labels, expected.choices)
    for bad, says in [([rows[0], 7], "item 2 should hold"), ([rows[0] | {"label": 4}], "item 1: "), ([], "no rows")]:
        path.write_text(json.dumps(bad, indent=indent), encoding)
        with pytest.raises(InputError, match=says):
            hellaswag(model, path)


def test_hellaswag_command_lists_disagreements(tmp_path, hf):
    other = tiny.write_hf(tmp_path / "other", tiny.arrays(seed=1))
    data = tiny.write_rows(tmp_path / "rows.jsonl", tiny.rows(12))
    command = ["hellaswag", str(hf), str(other), "--data", str(data)]
    result = json.loads(CliRunner().invoke(cli, [*command, "--json"]).stdout)
    pairs = list(zip(hellaswag(hf, data).choices, hellaswag(other, data).choices))
    assert list(zip(result["choices"], result["other"]["choices"])) == pairs
    differing = [row + 1 for row, (ours, theirs) in enumerate(pairs) if ours != theirs]
    assert [row["line"] for row in result["disagreements"]] == differing != []
    plain = CliRunner().invoke(cli, command)
    assert f"disagree on {len(differing)} of 12" in plain.stdout
    assert "12/12  acc" in plain.stderr
