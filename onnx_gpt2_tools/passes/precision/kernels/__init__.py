"""Convolutions and LSTMs in integer kernels, for `int8`.

| question | file |
| --- | --- |
| What is done to the model first, and what may the search then choose? | `scheme.py` |
| Which nodes work on bytes, once some convolutions do? | `region.py`; `writing.py` puts that into the graph |
| Which values does a byte stand for? | `ranges.py`, from what `survey.py` sees on real feeds |
| How do quiet channels keep their precision beside loud ones? | `balancing.py` |
| Which layers go into integers together, or not at all? | `stretches.py` |

The weights' own forms are `Static` and `Recurrent`, in `../forms/`.
"""
