"""Spellings of ops that slide a window over an image."""

from __future__ import annotations

import math

import numpy as np

from ...rewriting.site import Replacement, Site
from .axes import fixed_length
from .spelling import spelling

_MAX_TABLE = 1 << 22  # positions, or 32 MB in the file


@spelling("LpPool as AveragePool of powers", "LpPool")
def lp_pool(site: Site) -> Replacement:
    """LpPool<p>(x)  ->  (AveragePool(|x| ^ p) * window) ^ (1 / p)"""
    site.require(not site.attribute("ceil_mode"), "with ceil_mode its last window may be smaller than the others")
    p = site.attribute("p")
    window = {name: given for name, given in site.node.attributes.items() if name != "p"}
    powers = site.op.Pow(site.op.Abs(site.x), site.like(p))
    mean = site.op.AveragePool(powers, count_include_pad=1, **window)
    total = site.op.Mul(mean, site.like(math.prod(site.attribute("kernel_shape"))))
    return site.op.Pow(total, site.like(1 / p))


@spelling("Col2Im as Gather and ReduceSum", "Col2Im")
def col2im(site: Site) -> Replacement:
    """Each pixel is the sum of one entry for each cell of the window, or of an added 0 where no window puts one."""
    image = site.fixed(1, "image_shape")
    block = site.fixed(2, "block_shape")
    cells = math.prod(block)
    site.require(cells * math.prod(image) <= _MAX_TABLE, "its image is too large for a table of positions")
    channels = fixed_length(site, site.x, 1) // cells
    sources, count = _sources(site, image, block)
    entries = site.op.Pad(site.op.Reshape(site.x, [0, channels, count]), [0, 0, 0, 0, 0, 1])
    return site.op.ReduceSum(site.op.Gather(entries, sources, axis=2), axes=[2], keepdims=0)


def _sources(site: Site, image: list[int], block: list[int]) -> tuple[np.ndarray, int]:
    """For each cell and pixel, the position of its entry among those of a channel; and how many those are."""
    rank = len(image)
    pads = np.array(site.attribute("pads", [0] * 2 * rank))
    strides = np.array(site.attribute("strides", [1] * rank))
    dilations = np.array(site.attribute("dilations", [1] * rank))
    padded = pads[:rank] + image + pads[rank:]
    windows = (padded - dilations * (np.array(block) - 1) - 1) // strides + 1
    positions = np.arange(math.prod(block) * windows.prod()).reshape(-1, *windows)

    sources = np.full((len(positions), *padded), positions.size)
    for index, cell in enumerate(np.ndindex(*block)):
        starts = dilations * cell
        sources[index][tuple(map(slice, starts, starts + windows * strides, strides))] = positions[index]
    inside = map(slice, pads[:rank], pads[:rank] + image)
    return sources[(slice(None), *inside)], positions.size


@spelling("MaxUnpool as ScatterElements", "MaxUnpool")
def max_unpool(site: Site) -> Replacement:
    """Its indices are positions in the whole result, flattened."""
    x, indices, shape = site.first_inputs(3)
    if shape is None:
        kernel = np.array([1, 1, *site.attribute("kernel_shape")])
        rank = len(kernel) - 2
        strides = np.array([1, 1, *site.attribute("strides", [1] * rank)])
        pads = np.array(site.attribute("pads", [0] * 2 * rank))
        padding = np.array([0, 0, *(pads[:rank] + pads[rank:])])
        shape = site.op.Add(site.op.Mul(site.op.Shape(x), strides), kernel - strides - padding)
    zeros = site.op.Reshape(site.op.Expand(site.like(0), shape), [-1])
    filled = site.op.ScatterElements(zeros, site.op.Reshape(indices, [-1]), site.op.Reshape(x, [-1]))
    return site.op.Reshape(filled, shape)
