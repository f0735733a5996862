"""Generation and HellaSwag against transformers, each in a process of its own. Loading is not timed on either side.

python benchmarks/generation_speed.py generate HF_SOURCE [MODEL_FILE ...]
python benchmarks/generation_speed.py hellaswag HF_SOURCE --data FILE [MODEL_FILE ...]
"""

from __future__ import annotations

import argparse
import json
import statistics
from collections.abc import Mapping

from measure import TOOL, Command, measure, python

PROMPT, TOKENS = "Alan Turing theorized that computers would one day become", 40
LOAD = """
import json, sys, time, torch, transformers
torch.set_grad_enabled(False)
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1]).eval()
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
model(torch.tensor([[0]]))  # brings the weights into memory
"""
GENERATE = f"""{LOAD}
prompt = tokenizer(sys.argv[2], return_tensors="pt")
start = time.perf_counter()
new = model.generate(**prompt, max_new_tokens={TOKENS}, do_sample=False)[0, prompt.input_ids.shape[1] :].tolist()
print(json.dumps({{"token_ids": new, "tokens_per_second": len(new) / (time.perf_counter() - start)}}))
"""
# A row's four endings in one batch, under llm.c's rule.
HELLASWAG = f"""{LOAD}
rows = [json.loads(line) for line in open(sys.argv[2], encoding="utf-8")][: int(sys.argv[3])]
start, choices = time.perf_counter(), []
for row in rows:
    context = tokenizer.encode(row["ctx"])
    endings = [tokenizer.encode(" " + ending) for ending in row["endings"]]
    longest = max(map(len, endings))
    ids = torch.tensor([context + ending + [0] * (longest - len(ending)) for ending in endings])
    logits = model(ids, use_cache=False).logits[:, len(context) - 1 :]
    losses = [torch.nn.functional.cross_entropy(z[: len(e)], torch.tensor(e)) for z, e in zip(logits, endings)]
    choices.append(int(torch.stack(losses).argmin()))
print(json.dumps({{"choices": choices, "rows_per_second": len(rows) / (time.perf_counter() - start)}}))
"""


def compare(commands: Mapping[str, Command], speed: str, answers: str, rounds: int) -> None:
    """Median speeds as ratios to the first command's, and how many of its answers each one shares."""
    runs: dict[str, list[dict]] = {label: [] for label in commands}
    for _ in range(rounds):
        for label, command in commands.items():
            runs[label].append(json.loads(measure(command).stdout))
    speeds = {label: statistics.median(run[speed] for run in each) for label, each in runs.items()}
    peer = next(iter(commands))
    print(f"| engine | {speed.replace('_', ' ')} | ratio | same {answers} |\n| --- | ---: | ---: | ---: |")
    for label, each in runs.items():
        wanted = runs[peer][0][answers]
        same = sum(ours == theirs for ours, theirs in zip(each[0][answers], wanted))
        print(f"| {label} | {speeds[label]:.1f} | {speeds[label] / speeds[peer]:.2f} | {same}/{len(wanted)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=["generate", "hellaswag"])
    parser.add_argument("source")
    parser.add_argument("files", nargs="*")
    parser.add_argument("--data")
    parser.add_argument("--limit", type=int, default=100)
    given = parser.parse_intermixed_args()
    models = {"ONNX Runtime": [given.source], **{file: [file, "--tokenizer", given.source] for file in given.files}}
    if given.job == "generate":
        models["NumPy"] = [given.source, "--engine", "numpy"]
        ours = {label: [*TOOL, "generate", *model, PROMPT, "-n", TOKENS, "--json"] for label, model in models.items()}
        compare({"transformers": python(GENERATE, given.source, PROMPT), **ours}, "tokens_per_second", "token_ids", 3)
    else:
        options = ["--data", given.data, "--limit", given.limit, "--rule", "llm.c", "--json"]
        ours = {label: [*TOOL, "hellaswag", *model, *options] for label, model in models.items()}
        peer = python(HELLASWAG, given.source, given.data, given.limit)
        compare({"transformers": peer, **ours}, "rows_per_second", "choices", 1)
