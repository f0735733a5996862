"""Follows one axis of a model, such as its rows or its tokens, through the graph.

| file | gives |
| --- | --- |
| `tracer.py`, `trace.py`, `traced_node.py` | a trace: the dims and contents of every tensor on one feed |
| `lanes.py`, `tensor_lanes.py`, `layer_lanes.py` | each op's lanes: the axes along which it works slice by slice |
| `places.py`, `indexing.py` | where in a tensor the followed axis lies, through reshapes and lookups too |
| `preparing.py`, `building.py`, `resizing.py` | the edits before and after an axis is followed |
| `named_axes.py` | the axes that a user names in an option |
| `outline.py` | what a trace would say on every feed, with no run |
| `selections.py`, `hoisting.py`, `passages.py`, `queries.py` | moves a Slice or a Gather up the graph |
"""

from . import layer_lanes as layer_lanes  # importing these two registers their rules
from . import tensor_lanes as tensor_lanes
