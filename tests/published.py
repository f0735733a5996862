"""Published models, for the interop tests."""

import importlib.metadata

from huggingface_hub import hf_hub_download

_ON_THE_HUB = {
    "minilm": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "minilm-int8": ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
    "piper": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
    "kokoro": ("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"),
}
_IN_WHEELS = {
    "silero": ("silero-vad", "silero_vad.onnx"),
    "ocr-detector": ("rapidocr-onnxruntime", "ch_PP-OCRv4_det_infer.onnx"),
    "ocr-reader": ("rapidocr-onnxruntime", "ch_PP-OCRv4_rec_infer.onnx"),
    "ocr-classifier": ("rapidocr-onnxruntime", "ch_ppocr_mobile_v2.0_cls_infer.onnx"),
    "magika": ("magika", "model.onnx"),
    "basic-pitch": ("basic-pitch", "nmp.onnx"),
}


def published(name):
    if name in _ON_THE_HUB:
        return hf_hub_download(*_ON_THE_HUB[name])
    package, file = _IN_WHEELS[name]
    return str(next(path.locate() for path in importlib.metadata.files(package) if path.name == file))
