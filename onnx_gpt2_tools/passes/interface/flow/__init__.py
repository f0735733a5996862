"""How one axis of a model, its rows or its tokens, flows through the graph. Shared by dynamic-batch and add-cache."""

from . import layer_lanes as layer_lanes  # which registers its rules
