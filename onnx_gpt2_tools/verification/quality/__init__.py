"""How close a model of lower precision is to its original, on feeds like those that it meets in use.

| question | file |
| --- | --- |
| What do the passes and the verifier ask? | `gauge.py` |
| On which feeds? | `feeds.py`, from `given.py`, `text.py` and `streams.py` |
| How is a large model run? | `parts.py` |
| Which of some models is the fastest? | `timing.py` |
| What kind of thing is each output? | `outputs.py`, with `last_ops.py` and `sigmoids.py` |
| How far off is it? | `tally.py`, with `measures.py`, `signals.py` and `channels.py` |
| Where does the error enter? | `ranking.py`, with `branches.py` |
"""
