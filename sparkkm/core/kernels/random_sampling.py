"""Weighted random sampling without replacement, of rows in memory."""

from dataclasses import replace

import numpy as np

from sparkkm.core.kernels.arrays import Floats, Ints
from sparkkm.core.kernels.block import Block


def sample_indices(rng: np.random.Generator, probabilities: Floats, sample_size: int) -> Ints:
    """Sample up to `sample_size` indices without replacement (Efraimidis and Spirakis, 2006).

    `probabilities` need not sum to 1. An index with probability 0 is never returned.
    """
    keys = probabilities / rng.exponential(size=len(probabilities))
    if sample_size < len(keys):
        indices = np.argpartition(-keys, sample_size)[:sample_size]
    else:
        indices = np.arange(len(keys))
    indices = indices[np.lexsort((indices, -keys[indices]))]
    return indices[keys[indices] > 0]


def draw_priority_sample(
    block: Block, sample_size: int, rng: np.random.Generator, importances: Floats | None = None
) -> Block:
    """Return at most `sample_size` rows of `block`, reweighted to represent all of its rows.

    This is priority sampling (Duffield, Lund and Thorup, 2007). A row's inclusion probability
    grows with its value in `importances`, which defaults to its weight.
    """
    if len(block) <= sample_size:
        return block
    if importances is None:
        importances = block.weights
    priorities = importances / (1 - rng.random(len(block)))
    threshold = np.partition(priorities, -sample_size - 1)[-sample_size - 1]
    is_sampled = priorities > threshold
    inverse_probabilities = np.maximum(threshold / importances[is_sampled], 1)
    sampling_weights = block.sampling_weights[is_sampled] * inverse_probabilities
    return replace(block.take(is_sampled), sampling_weights=sampling_weights)
