"""When a number is a mask, and no quantity.

Attention hides a key by lowering its score so far that the softmax gives it no weight. Exporters do so with -1e4,
-1e9, the lowest float or minus infinity. All the numbers here are magnitudes.
"""

# The masking threshold: a constant of this size or more is taken for a mask. It is a little below 1e4, the mildest
# constant in use, so that this still counts after rounding (to 9984 in bfloat16) or with a score added to it.
MASKING = 9e3

# From here a number stands for infinity: a float32 score added to it vanishes without trace. Data never gets this
# large, whereas samples of sound or coordinates do pass MASKING. So this is the test where a value may be either.
ABSORBING = 1e30

# The least size of each family of masking constants, largest first: the lowest float, 1e9 and 1e4. One tensor can hold
# several families, each of which dwarfs the next.
MASKING_FAMILIES = (ABSORBING, 9e7, MASKING)

# No constant's size, but a distance: a score this far below the best of its row gets e^-30 of that one's weight, which
# is lost in a float32 sum.
NEGLIGIBLE_SCORE_GAP = 30
