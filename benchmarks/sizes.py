"""Whether models that `dynamic-length` and `dynamic-size` have freed are right, and as fast as a dynamic export.

python benchmarks/sizes.py text STATIC.onnx DYNAMIC.onnx SENTENCES
python benchmarks/sizes.py pictures [resnet50] [detr-backbone]      (needs .ci/interop-setup, and timm for DETR)

`text` takes two exports of one model, and a folder with one .npz of `input_ids` and `attention_mask` for each batch.
They are timed on one thread, under the default optimiser, taking turns at each batch. `pictures` exports each model at
224 x 224, and compares the result with PyTorch at other sizes.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime as ort

from onnx_gpt2_tools import transform

ROUNDS = 3
TRACED = (1, 3, 224, 224)
OTHER_SIZES = [(160, 160), (320, 256), (333, 517)]


def freed(model, passes, folder):
    target = Path(folder, "freed.onnx")
    for step in transform(model, passes, output=target).report.steps:
        print(f"{step.name}: {step.verdict}; {step.checked}; {step.seconds:.1f} s", *step.notes, sep="\n  ")
    return load(target)


def load(path):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    return ort.InferenceSession(str(path), options)


def text(folder, static, dynamic, sentences):
    sessions = [freed(static, "dynamic-batch,dynamic-length", folder), load(dynamic)]
    feeds = [dict(np.load(path)) for path in sorted(Path(sentences).glob("*.npz"))]
    seconds = np.full((len(feeds), len(sessions)), np.inf)
    error = 0.0
    for _ in range(ROUNDS):
        for row, feed in enumerate(feeds):
            answers = []
            for column, session in enumerate(sessions):
                start = time.process_time()
                answers.append(session.run(None, feed)[0])
                seconds[row, column] = min(seconds[row, column], time.process_time() - start)
            error = max(error, np.abs(answers[0] - answers[1]).max())
    ours, theirs = seconds.sum(0)
    print(f"{len(feeds)} batches: largest error {error:.1e}, {ours / theirs:.3f} times the dynamic export's time")


def pictures(folder, *names):
    import torch
    import transformers

    class LastMap(torch.nn.Module):
        def __init__(self, backbone):
            super().__init__()
            self.backbone = backbone

        def forward(self, pixels):
            maps = self.backbone(pixels, torch.ones_like(pixels[:, 0]))
            return maps[-1][0]

    makers = {
        "resnet50": lambda: transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50"),
        "detr-backbone": lambda: LastMap(transformers.DetrModel.from_pretrained("facebook/detr-resnet-50").backbone),
    }
    for name in names or makers:
        net = makers[name]().eval()
        path = Path(folder, f"{name}.onnx")
        torch.onnx.export(net, (torch.randn(TRACED),), path, input_names=["pixels"], dynamo=False)
        session = freed(path, "dynamic-size", folder)
        for size in OTHER_SIZES:
            pixels = torch.randn(*TRACED[:2], *size)
            with torch.no_grad():
                output = net(pixels)
            expected = getattr(output, "logits", output).numpy()
            [actual] = session.run(None, {"pixels": pixels.numpy()})
            assert actual.shape == expected.shape
            error = np.abs(actual - expected).max() / np.abs(expected).max()
            print(f"{name} at {size[0]} x {size[1]}: largest error {error:.1e} of the largest value")


if __name__ == "__main__":
    trials = {"text": text, "pictures": pictures}
    if len(sys.argv) < 2 or sys.argv[1] not in trials:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        trials[sys.argv[1]](scratch, *sys.argv[2:])
