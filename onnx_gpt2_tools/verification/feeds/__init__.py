"""The feeds that the verifier makes up. A feed holds a value for each of a model's inputs.

| file | gives |
| --- | --- |
| `series.py` | the feeds that every model is tried on |
| `maker.py` | one feed, at given shapes and in a given style |
| `sizes.py`, `stretches.py` | the sizes to try, and the ways in which a feed can grow |
| `ordinary.py`, `hard.py` | values like those in use, and values meant to tell two graphs apart |
| `tables.py` | feeds that read the rows in which two models' tables differ |
| `pullback.py`, `attributes.py` | the values that the graph itself looks for |
"""
