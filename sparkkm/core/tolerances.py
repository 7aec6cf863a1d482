"""Numerical tolerances and floors that several packages share.

A tolerance that only one module needs is defined beside its check.
"""

# Relative. Values this close differ only by rounding: a few thousand units in the last place.
ROUNDING_TOLERANCE = 1e-12
# Relative. For results of long or cancelling computations, such as costs and loads.
COMPARISON_TOLERANCE = 1e-9
# A descent is abandoned if this many more steps like its last would not reach its goal.
LOOKAHEAD_STEPS = 4

# Floor for a denominator that may be zero.
MIN_DIVISOR = 1e-300
# Floor for a sampling weight. It stays positive when it is divided by a realistic total.
MIN_SAMPLING_WEIGHT = 1e-200
# Floor for a scale or a weight whose square and reciprocal must stay finite and nonzero.
MIN_SCALE = 1e-100
