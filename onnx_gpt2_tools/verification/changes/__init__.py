"""Finds what differs between an old graph and a new one, and tries each such region alone.

1. Line the graphs up: `numbering` finds identical values, `guesses` and `fingerprints` pair others, `matching` joins
   the two, and `cuts` says where a region may start.
2. Cut out what lies between: `regions`, and `bodies` and `branches` for subgraphs.
3. Run both sides of each region: `trial`, with `parts`, `referee` and `evidence`. Its values come from `real_inputs`,
   `stress`, `slots`, `aims` and `twins`.
4. Run it at and past its limits: `integers`, `meters`, `limits` and `straddling`.
5. Where the sides part, rule the values out with `bounds`, or look for a whole-model feed with `witnesses`.

`examination` drives all this for two graphs, and `inquiry` for one region.
"""
