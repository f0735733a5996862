"""Ops that compute nothing: each entry of their result is an entry of an input, so they are exact in any type."""

from .names import named

RESHAPES = named("Flatten Reshape Squeeze Unsqueeze")  # every entry once, in its order
REORDERINGS = named("DepthToSpace SpaceToDepth Transpose")  # every entry once, in another order
REPEATS = named("Expand Tile")  # every entry, perhaps several times
GATHERS = named("Gather GatherElements GatherND")  # the entries that their indices name
CUTS = named("Slice Split")

# The result holds entries of the first input only. The other inputs say which, and where they go.
MOVES_OF_FIRST_INPUT = RESHAPES | REORDERINGS | REPEATS | GATHERS | CUTS | named("Identity")
MOVES = MOVES_OF_FIRST_INPUT | named("Concat Pad")
