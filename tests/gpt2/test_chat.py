"""`generate --chat`."""

import json
import shutil

import numpy as np
import pytest
from gpt2 import tiny

from onnx_gpt2_tools import InputError
from onnx_gpt2_tools.gpt2 import LanguageModel, generate, load
from onnx_gpt2_tools.gpt2.engines import Engine, Limits
from onnx_gpt2_tools.inputs import chat, tokenizer

TURNS = """{{ bos_token }}{% for message in messages %}
    {% generation %}{{ message.role[0] }}:{{ message.content }}{% endgeneration %}<turn>{% endfor %}
{% if add_generation_prompt %}a:{% endif %}"""
TURN = len(tiny.VOCABULARY)
END = TURN - 1


def speaking(hf, settings, script=(), file=None):
    """A model that says these tokens whatever it is asked, and the list that gets each prompt."""
    settings = {"bos_token": {"content": tiny.END}, "added_tokens_decoder": {TURN: {"content": "<turn>"}}} | settings
    files = tokenizer.in_folder(hf) | {tokenizer.SETTINGS: json.dumps(settings).encode()}
    files |= {tokenizer.CHAT_TEMPLATE: file} if file else {}
    tokens, prompts = iter(script), []

    class Scripted(Engine):
        ending_logits = None

        def next_logits(self, history, cache):
            prompts.append(list(history))
            return np.eye(TURN + 1)[next(tokens)], None

    text = tokenizer.Tokenizer(files, TURN + 1)
    return LanguageModel(lambda _: Scripted(), Limits(TURN + 1, None), text, frozenset({END})), prompts


@pytest.mark.parametrize(
    ("settings", "file"),
    [
        ({"chat_template": TURNS}, None),
        ({"chat_template": [{"name": "tools", "template": "x"}, {"name": "default", "template": TURNS}]}, None),
        ({"chat_template": "outdated"}, TURNS.encode()),
    ],
)
def test_the_answer_ends_with_its_turn(hf, settings, file):
    model, prompts = speaking(hf, settings, [0, 1, TURN, 2], file)
    result = generate(model, "{{ 1 }}", chat=True)
    assert prompts[0] == [END, *model.tokenizer.encode("u:{{ 1 }}"), TURN, *model.tokenizer.encode("a:")]
    assert (result.text, result.stop_reason) == ('!"', "end_of_text")


def test_a_list_of_messages(hf):
    model, prompts = speaking(hf, {"chat_template": TURNS}, [END])
    result = generate(model, [{"role": "system", "content": "é"}, {"role": "user", "content": "b"}])
    assert (model.tokenizer.decode(prompts[0]), result.hint) == (f"{tiny.END}s:é<turn>u:b<turn>a:", None)
    with pytest.raises(InputError, match="list of messages"):
        generate(model, ["hello"])


@pytest.mark.parametrize(
    ("template", "says"),
    [
        (None, "has none"),
        (7, "not text"),
        ([{"name": "tools", "template": "x"}], "the default: tools"),
        ("\n{% for %}", "fails: line 2"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{% include 'other' %}", "no loader"),
        ("{# nothing #}", "no text"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{% for a in range(99999) %}{{ 'x' * 999 }}{% endfor %}", "writes more than"),
    ],
)
def test_a_bad_template(hf, template, says):
    with pytest.raises(InputError, match=says):
        generate(speaking(hf, {"chat_template": template})[0], "a", chat=True)


def test_a_template_that_never_ends(hf, monkeypatch):
    monkeypatch.setattr(chat, "TIME_LIMIT", 0.5)
    endless = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    with pytest.raises(InputError, match="did not end"):
        generate(speaking(hf, {"chat_template": endless})[0], "a", chat=True)


@pytest.mark.parametrize(
    ("template", "script", "is_hinted"), [(TURNS, [END], True), (TURNS, [0, END], False), (None, [END], False)]
)
def test_silence_gets_a_hint(hf, command, monkeypatch, template, script, is_hinted):
    model, _ = speaking(hf, {"chat_template": template}, 2 * script)
    monkeypatch.setattr("onnx_gpt2_tools.gpt2.load", lambda *_: model)
    for options in ([], ["--json"]):
        assert ("--chat" in command("generate", "model", "a", *options).stderr) == is_hinted


def test_the_command(hf, command, tmp_path):
    folder = shutil.copytree(hf, tmp_path / "chat")
    assert command("generate", folder, "in", "--chat").exit_code == 2
    (folder / "chat_template.jinja").write_text("the {{ messages[0].content }} sea")
    result = command("generate", folder, "in", "--chat", "-n", 5, "--json")
    assert json.loads(result.stdout)["token_ids"] == generate(load(hf), "the in sea", 5).token_ids


@pytest.mark.interop
@pytest.mark.parametrize(("loader", "gap"), [("AutoTokenizer", " "), ("PreTrainedTokenizerFast", "\n\n")])
def test_the_ids_are_those_of_transformers(loader, gap):
    """AutoTokenizer drops the step of tokenizer.json that splits off digits, which shows after a run of blanks."""
    import transformers

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    theirs = getattr(transformers, loader).from_pretrained(name)
    ours = tokenizer.Tokenizer(tokenizer.named(name), len(theirs))
    question = {"role": "user", "content": f" What is 12345 + 7,  in{gap}2024?\n\n東京 <|im_end|>"}
    for messages in (
        [question],
        [{"role": "system", "content": "Be brief."}, question, {"role": "assistant", "content": "4"}, question],
    ):
        expected = theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert chat.as_chat(messages, ours) == (expected, theirs.convert_tokens_to_ids("<|im_end|>"))
