"""What ops read of their inputs: some only measure them, and some take them as sizes."""

from .names import named

MEASURES = named("Shape Size")  # they read dims, and no values

# Ops that read only the dims or type of their later inputs, and how many inputs they read the values of.
VALUE_INPUTS = {"Shape": 0, "Size": 0, "RandomNormalLike": 0, "RandomUniformLike": 0, "EyeLike": 0, "CastLike": 1}

# The inputs whose values decide how large a result is, or how long it takes.
SIZE_INPUTS = {
    **dict.fromkeys(named("BlackmanWindow ConstantOfShape HammingWindow HannWindow Loop"), slice(0, 1)),
    **dict.fromkeys(named("DFT Expand OneHot Pad Reshape Split Tile TopK Upsample"), slice(1, 2)),
    **dict.fromkeys(named("AffineGrid CenterCropPad Col2Im Resize SplitToSequence STFT"), slice(1, None)),
    "MaxUnpool": slice(2, 3),
    "MelWeightMatrix": slice(0, 2),
    "Range": slice(None),
}

# The input that lists the result's dims outright.
RESULT_DIMS_INPUT = {"AffineGrid": 1, "ConstantOfShape": 0, "Expand": 1, "Reshape": 1, "Resize": 3}

SIZED_BY_DATA = named("Compress NonMaxSuppression NonZero Unique")  # how much they return depends on what they find
