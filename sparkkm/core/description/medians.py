"""Weighted medians by cluster, from two passes that each build a histogram.

The first histogram has a bin for each sign and binary exponent. The second divides the bin that
holds the median evenly. The result is exact if its last bin holds only one distinct value.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from sparkkm.core.kernels.arrays import Floats, Ints, generate_slices
from sparkkm.core.kernels.compiled import kernel
from sparkkm.core.tolerances import ROUNDING_TOLERANCE

BIN_COUNT = 512
# Exponents are clipped to this magnitude, so that both signs fit in BIN_COUNT bins.
_MAX_EXPONENT = 127
# The clusters in one shuffle record (3 MB).
_CLUSTERS_PER_CHUNK = 256


@dataclass(frozen=True)
class Histogram:
    """The total weight, and the minimum and maximum value, in each bin of each cluster.

    All arrays have the shape (k, BIN_COUNT).
    """

    weights: Floats
    minima: Floats
    maxima: Floats

    @staticmethod
    def create_empty(k: int) -> "Histogram":
        """Return the histogram of `k` clusters without rows."""
        shape = (k, BIN_COUNT)
        return Histogram(np.zeros(shape), np.full(shape, np.inf), np.full(shape, -np.inf))

    @classmethod
    def concatenate(cls, chunks: Sequence["Histogram"]) -> "Histogram":
        """Reassemble the `chunks` of `split`."""
        return cls(
            np.concatenate([chunk.weights for chunk in chunks]),
            np.concatenate([chunk.minima for chunk in chunks]),
            np.concatenate([chunk.maxima for chunk in chunks]),
        )

    def split(self) -> Iterator["Histogram"]:
        """Yield the histograms of consecutive ranges of clusters."""
        for chunk in generate_slices(0, len(self.weights), _CLUSTERS_PER_CHUNK):
            yield Histogram(self.weights[chunk], self.minima[chunk], self.maxima[chunk])

    def merge(self, other: "Histogram") -> "Histogram":
        """Merge two partitions' histograms: add each bin's weights, and keep its extreme values."""
        return Histogram(
            self.weights + other.weights,
            np.minimum(self.minima, other.minima),
            np.maximum(self.maxima, other.maxima),
        )

    def add_values(
        self, labels: Ints, values: Floats, weights: Floats, bounds: "MedianBounds | None" = None
    ) -> None:
        """Add weighted `values` to the clusters in `labels`, in place. NaN is ignored.

        Without `bounds` the bins are by sign and exponent. With them, the bins divide each
        cluster's interval evenly, and values outside it are ignored.
        """
        intervals = np.zeros((2, 0)) if bounds is None else np.array([bounds.lower, bounds.upper])
        _add_to_bins(labels, values, weights, intervals, self.weights, self.minima, self.maxima)

    def locate_medians(self, ranks: Floats | None = None) -> "MedianBounds":
        """Find the bin of each cluster in which the cumulative weight reaches `ranks`.

        `ranks` has the shape (k,), and defaults to half of each cluster's weight.
        """
        cumulative = np.cumsum(self.weights, axis=1)
        total_weights = cumulative[:, -1]
        ranks = total_weights / 2 if ranks is None else np.minimum(ranks, total_weights)
        tolerances = ROUNDING_TOLERANCE * total_weights
        is_reached = (cumulative >= (ranks - tolerances)[:, None]) & (self.weights > 0)
        bins = is_reached.argmax(axis=1)
        selected = (np.arange(len(bins)), bins)
        bin_weights = self.weights[selected]
        bin_ranks = ranks - cumulative[selected] + bin_weights
        # If the weight divides exactly after this bin, the median lies halfway to the next value.
        is_later_bin = np.arange(BIN_COUNT) > bins[:, None]
        next_values = np.where(is_later_bin, self.minima, np.inf).min(axis=1)
        with np.errstate(invalid="ignore"):
            is_between_bins = (bin_ranks >= bin_weights - tolerances) & (next_values < np.inf)
            midpoints = (self.maxima[selected] + next_values) / 2
            lower = np.where(is_between_bins, midpoints, self.minima[selected])
            upper = np.where(is_between_bins, midpoints, self.maxima[selected])
            interpolated = lower + (upper - lower) * bin_ranks / bin_weights
        estimates = np.where(bin_weights > 0, interpolated, np.nan)
        return MedianBounds(lower, upper, bin_ranks, estimates)


@dataclass(frozen=True)
class MedianBounds:
    """The interval that holds each cluster's median. All arrays have the shape (k,).

    Attributes:
        lower: The minimum value in the interval.
        upper: The maximum value in the interval.
        ranks: The weight in the interval that precedes the median.
        estimates: The median by linear interpolation, or NaN for a cluster without values.
    """

    lower: Floats
    upper: Floats
    ranks: Floats
    estimates: Floats

    @property
    def is_exact(self) -> bool:
        """Whether every interval is a single value, so that no second pass is needed."""
        return not (self.lower < self.upper).any()

    def refine_estimates(self, histogram: Histogram) -> Floats:
        """Return the medians, given a `histogram` of the values within these bounds."""
        refined = histogram.locate_medians(self.ranks).estimates
        return np.where(self.lower < self.upper, refined, self.estimates)


@kernel
def _add_to_bins(
    labels: Ints,
    values: Floats,
    weights: Floats,
    intervals: Floats,
    bin_weights: Floats,
    minima: Floats,
    maxima: Floats,
) -> None:
    """Implement `Histogram.add_values`. `intervals` has the shape (2, k), or (2, 0) for none."""
    bits = values.view(np.int64)
    for row in range(len(values)):
        label = labels[row]
        value = values[row]
        if np.isnan(value) or weights[row] == 0:
            continue
        if intervals.shape[1] == 0:
            exponent = (bits[row] >> 52 & 2047) - 1023  # of an IEEE 754 double
            offset = min(max(exponent, -_MAX_EXPONENT), _MAX_EXPONENT) + _MAX_EXPONENT
            index = BIN_COUNT // 2 + (offset if value >= 0 else -1 - offset)
        else:
            lower = intervals[0, label]
            upper = intervals[1, label]
            if not (lower <= value <= upper and lower < upper):
                continue
            index = int((value - lower) / (upper - lower) * (BIN_COUNT - 1))
        bin_weights[label, index] += weights[row]
        minima[label, index] = min(minima[label, index], value)
        maxima[label, index] = max(maxima[label, index], value)
