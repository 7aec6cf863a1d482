"""k-means++ initialization, which k-medoids also uses instead of PAM's slower BUILD phase."""

import numpy as np

from sparkkm.core.distances.measures import DistanceMeasure
from sparkkm.core.kernels.arrays import Floats, Ints, to_dense
from sparkkm.core.kernels.block import Block
from sparkkm.core.kernels.pairwise import ReferencePoints
from sparkkm.core.kernels.random_sampling import sample_indices


def select_kmeans_plus_plus(
    rows: Block,
    measure: DistanceMeasure,
    count: int,
    rng: np.random.Generator,
    reduced_distances: Floats | None = None,
) -> Ints:
    """Choose `count` of `rows` as centers by greedy k-means++, and return their indices.

    Each center is the best of 2 + ln(`count`) random rows (Arthur and Vassilvitskii, 2007). There
    are fewer than `count` if all rows coincide with a center before then. To add to existing
    centers, pass each row's reduced distance to the nearest of them as `reduced_distances`.
    """
    if reduced_distances is None:
        probabilities = rows.weights
        reduced_distances = np.full(len(rows), np.inf)
    else:
        probabilities = rows.weights * reduced_distances
    selected: list[int] = []
    while len(selected) < count:
        candidates = sample_indices(rng, probabilities, 2 + int(np.log(count)))
        if len(candidates) == 0:
            break
        points = ReferencePoints(to_dense(rows.values[candidates]))
        trial_distances = measure.compute_reduced_distances(rows.values, points)
        np.minimum(trial_distances, reduced_distances[:, None], out=trial_distances)
        best = int((rows.weights @ trial_distances).argmin())
        selected.append(int(candidates[best]))
        reduced_distances = trial_distances[:, best].copy()
        reduced_distances[selected[-1]] = 0
        probabilities = rows.weights * reduced_distances
    return np.array(selected, np.int64)
