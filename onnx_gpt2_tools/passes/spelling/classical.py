"""Spellings of the ops that scikit-learn's converters put in front of a model. Few runtimes have any of them."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType as T

from ...ops import ML_DOMAIN
from ...rewriting.site import Replacement, Site
from .axes import END
from .spelling import spelling

_MAX_GRAMS = 4096  # each token is compared with each of them


@spelling("Binarizer as Greater", f"{ML_DOMAIN}.Binarizer")
def binarizer(site: Site) -> Replacement:
    site.require(site.has_type(site.x, T.FLOAT), "it reads another type than float32")
    is_above = site.op.Greater(site.x, site.like(site.attribute("threshold")))
    return site.cast(is_above, T.FLOAT)


@spelling("Scaler as Sub and Mul", f"{ML_DOMAIN}.Scaler")
def scaler(site: Site) -> Replacement:
    site.require(site.has_type(site.x, T.FLOAT), "it reads another type than float32")
    site.require(site.rank() in (1, 2), "its features are not on its last axis")
    centred = site.op.Sub(site.x, site.like(site.attribute("offset")))
    return site.op.Mul(centred, site.like(site.attribute("scale")))


@spelling("ArrayFeatureExtractor as Gather", f"{ML_DOMAIN}.ArrayFeatureExtractor")
def feature_extractor(site: Site) -> Replacement:
    """Of a vector it makes a matrix of one row."""
    x, indices = site.inputs
    picked = site.op.Gather(x, site.op.Reshape(indices, [-1]), axis=site.rank() - 1)
    return site.op.Unsqueeze(picked, axes=[0]) if site.rank() == 1 else picked


@spelling("TfIdfVectorizer as Equal and ReduceSum", "TfIdfVectorizer")
def tf_idf(site: Site) -> Replacement:
    """It counts how often each *gram*, a short run of tokens, occurs in each row. Its pool lists them by length."""
    pool = site.attribute("pool_int64s")
    site.require(pool, "its tokens are strings")
    columns = site.attribute("ngram_indexes")
    site.require(len(columns) <= _MAX_GRAMS, f"it has more than {_MAX_GRAMS} grams")
    site.require(sorted(columns) == list(range(len(columns))), "its grams do not have one column each")
    last = site.rank() - 1

    counts = []
    for length, tokens in enumerate(np.split(pool, site.attribute("ngram_counts")[1:]), 1):
        if tokens.size:
            counts.append(_occurrences(site, tokens.reshape(-1, length)))
    result = site.op.Gather(site.op.Concat(*counts, axis=last), np.argsort(columns), axis=last)

    mode = site.attribute("mode")
    weights = site.attribute("weights")
    if mode == "IDF":
        result = site.op.Min(result, np.float32(1))
    if mode != "TF" and weights:
        site.require(columns == sorted(columns), "its weights may be meant for its grams, or for its columns")
        result = site.op.Mul(result, np.array(weights, np.float32))
    return result


def _occurrences(site: Site, grams: np.ndarray) -> ir.Value:
    """Of grams of one length. The tokens of a gram may lie further apart than 1, all by the same stride."""
    length = grams.shape[1]
    token_axis = site.rank() - 1
    tokens = site.op.Unsqueeze(site.cast(site.x, T.INT64), axes=[token_axis + 1])
    first, *later = [site.cast(site.op.Equal(tokens, column.copy()), T.FLOAT) for column in grams.T]
    strides = range(1, site.attribute("max_skip_count") + 2) if later else [1]

    total = None
    for stride in strides:
        starts = first
        for place, matches in enumerate(later, 1):
            starts = site.op.Mul(starts, _moved_back(site, matches, token_axis, place * stride))
        total = starts if total is None else site.op.Add(total, starts)
    if not site.attribute("min_gram_length") <= length <= site.attribute("max_gram_length"):
        total = site.op.Mul(total, np.float32(0))
    return site.op.ReduceSum(total, axes=[token_axis], keepdims=0)


def _moved_back(site: Site, matches: ir.Value, axis: int, steps: int) -> ir.Value:
    """Entry i is what entry i + steps was, and 0 past the end."""
    pads = np.zeros((2, site.rank() + 1), np.int64)
    pads[1, axis] = steps
    return site.op.Slice(site.op.Pad(matches, pads.ravel()), [steps], [END], [axis])
