"""A lossy pass's claim beside its loss on feeds that it never saw, with ONNX Runtime's own tool for comparison.

    real_loss.py MODEL.onnx FEEDS MEASURE [NAME]...

FEEDS holds two folders of .npz feeds: `give`, for --inputs, and `score`. MEASURE is `logits`, `probabilities` or
`signal`, for the first output. A NAME is a pipeline, with `@give` behind it if it gets those feeds, or a peer of
precision.py. No measure here is the tool's own.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from measure import TOOL, measure, python
from precision import PEERS, first_output, load, log_softmax, speed


def divergence(old, new):
    """The mean KL, and how often the first choice is kept, of log-probabilities."""
    old, new = (np.concatenate([rows.reshape(-1, rows.shape[-1]) for rows in side]) for side in (old, new))
    kl = (np.exp(old) * (old - new)).sum(axis=-1).mean()
    return f"KL {kl:.2g}, top-1 {(old.argmax(axis=-1) == new.argmax(axis=-1)).mean():.1%}"


def logits(old, new):
    return divergence(map(log_softmax, old), map(log_softmax, new))


def probabilities(old, new):
    return divergence(*([np.log(rows.astype(float) + 1e-30) for rows in side] for side in (old, new)))


def signal(old, new):
    """Half of noise over signal, as a budget counts it."""
    old, new = (np.concatenate([values.ravel() for values in side]).astype(float) for side in (old, new))
    return f"loss {np.square(old - new).mean() / old.var() / 2:.2g}"


def convert(name, model, feeds, folder):
    """The result's path, the run that made it, and what the tool claims."""
    path, report = folder / "out.onnx", folder / "report.json"
    if name in PEERS:
        return path, measure(python(PEERS[name], model, path)), ""
    passes, _, given = name.partition("@")
    options = ["--inputs", feeds / given] if given else []
    run = measure([*TOOL, "transform", model, "--passes", passes, "-o", path, "--report", report, *options])
    quality = json.loads(report.read_text())["steps"][-1]["quality"]
    return path, run, f"claims {quality['loss']:.2g} of {quality['budget']:g}, " if quality else "claims no loss, "


def main(model, feeds, kind, *names):
    original = load(model)
    scored = [dict(np.load(path)) for path in sorted(Path(feeds, "score").glob("*.npz"))]
    answers = [first_output(original, feed) for feed in scored]
    for name in names or ("int8", "float16@give", "int8@give", "int4@give"):
        with tempfile.TemporaryDirectory() as folder:
            path, run, claim = convert(name, model, Path(feeds), Path(folder))
            size = sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*"))
            session = load(path)
            found = MEASURES[kind](answers, [first_output(session, feed) for feed in scored])
            ratio = speed(original, session, scored[0], 1)
        print(f"{name}: {run.seconds:.1f} s, {size / 1e6:.1f} MB, {claim}{found}, {ratio}", flush=True)


MEASURES = {"logits": logits, "probabilities": probabilities, "signal": signal}

if __name__ == "__main__":
    if len(sys.argv) < 4 or sys.argv[3] not in MEASURES:
        sys.exit(__doc__)
    main(*sys.argv[1:])
