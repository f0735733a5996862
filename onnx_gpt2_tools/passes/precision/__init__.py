"""`float16`, `int8` and `int4`: the passes that lower a model's precision.

| question | file |
| --- | --- |
| Is there data to measure on, and what then? | `base.py`; without any, `unmeasured.py` and `risks.py` |
| Which constants are weights, and which may be lowered? | `weights.py`, `uses.py`, `eligible.py` |
| Which forms may `int8` and `int4` give a weight? | `ladders.py` decides; `forms/` has the forms |
| Which ops may `float16` compute in float16? | `float16.py` decides; `halving.py` and `casting.py` apply it |
| Which weights must stay higher, to fit the budget? | `search.py`, which `trials.py` runs on a `scheme.py` |
| How are values rounded? | `rounding.py` and `conditioning.py` for integer kernels; `scaling.py` for storage alone |
| How is the model looked at? | `gauge.py`, `taps.py` |
"""
