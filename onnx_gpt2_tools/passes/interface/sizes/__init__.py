"""The `dynamic-length` and `dynamic-size` passes, which free dims that an export fixed.

Each pass says which dims of which inputs to free, and `freeing.py` does the rest.

| file | gives |
| --- | --- |
| `extents.py` | an extent: a size inside the model, as a function of a freed dim |
| `makeups.py`, `regrouping.py` | a makeup: the extents and numbers that one axis is made of, through a Reshape too |
| `following.py`, `findings.py` | the makeup of every axis, found by sweeps over the graph |
| `branches.py` | the dims by which an If chooses, which cannot be freed |
| `measured.py` | what the graph itself computes from the Shape of a freed dim |
| `visit.py`, `rules/` | what each op does to a freed axis where that is no lane, and the edit that it needs |
| `tables.py`, `sizer.py` | constants with an entry for each place, and sizes, for any size of the inputs |
"""
