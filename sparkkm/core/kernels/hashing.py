"""Hashes of a row's content, which give randomness that does not depend on partitioning.

Saved models store row hashes, so their values must never change.
"""

import numpy as np
from numpy.typing import NDArray

from sparkkm.core.kernels.arrays import Floats, Hashes, Ints, Matrix, is_sparse
from sparkkm.core.kernels.compiled import kernel

# 2**64 divided by the golden ratio: the increment of SplitMix64.
_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)


def hash_rows(rows: Matrix, nonzero_features: Ints | None = None) -> Hashes:
    """Return a 64-bit hash of each row, equal for its dense, sparse and float32 forms.

    Zeros of either sign do not contribute. If sparse `rows` were reduced to the columns
    `nonzero_features`, the hashes are those of the rows before that.
    """
    hashes = np.empty(rows.shape[0], np.uint64)
    if is_sparse(rows):
        features = _get_original_features(rows, nonzero_features)
        _hash_sparse_rows(rows.data.view(np.uint64), features, rows.indptr, hashes)
    else:
        _hash_dense_rows(rows, hashes)
    return hashes


def compute_checksum(rows: Matrix, nonzero_features: Ints | None = None) -> int:
    """Return a checksum of `rows` that ignores their order. It is much faster than `hash_rows`.

    If sparse `rows` were reduced to the columns `nonzero_features`, the checksum is that of the
    rows before that.
    """
    if not is_sparse(rows):
        return int(_compute_dense_checksum(rows.view(f"u{rows.itemsize}")))
    features = _get_original_features(rows, nonzero_features)
    bits = rows.data.view(np.uint64)
    return int((bits + (bits >> np.uint64(32))) @ (2 * features + 1).astype(np.uint64))


def _get_original_features(rows: Matrix, nonzero_features: Ints | None) -> Ints:
    """Return the feature index that each stored value had before the columns were reduced."""
    if nonzero_features is None:
        return np.asarray(rows.indices)
    return np.asarray(np.append(nonzero_features, -1)[rows.indices])


def hash_strings(data: NDArray[np.uint8], offsets: Ints) -> Hashes:
    """Return a 64-bit hash of each string `data[offsets[i]:offsets[i + 1]]`."""
    hashes = np.empty(len(offsets) - 1, np.uint64)
    _fill_string_hashes(data, offsets, hashes)
    return hashes


def combine_hashes(hashes: Hashes, *others: Hashes) -> Hashes:
    """Combine arrays of hashes elementwise into one. The order of the arguments matters."""
    for other in others:
        hashes = hashes * _GOLDEN_GAMMA + other
    return hashes


def combine_with_weights(hashes: Hashes, weights: Floats) -> Hashes:
    """Return hashes that also distinguish equal rows with different `weights`."""
    return hashes + (weights + 0.0).view(np.uint64) * _GOLDEN_GAMMA


def find_unique_hashes(hashes: Hashes) -> tuple[Ints, Ints]:
    """Return the index and the inverse of `np.unique(hashes)`, without its slow stable sort."""
    first_indices = np.empty(len(hashes), np.int64)
    inverse = np.empty(len(hashes), np.int64)
    unique_count = _fill_unique_indices(hashes, hashes.argsort(), first_indices, inverse)
    return first_indices[:unique_count], inverse


def to_unsigned_seed(seed: int) -> int:
    """Return `seed` modulo 2**64, since the Param may be negative and NumPy's seeds may not."""
    return seed % 2**64


def hash_to_uniforms(hashes: Hashes, seed: int) -> Floats:
    """Map each hash to a pseudorandom number in (0, 1], independently for each `seed`."""
    uniforms = np.empty(len(hashes))
    _fill_uniforms(hashes, np.uint64(to_unsigned_seed(seed)), uniforms)
    return uniforms


@kernel
def hash_to_uniform(row_hash: np.uint64, seed: np.uint64) -> float:
    """Map one hash to a pseudorandom number in (0, 1], independently for each `seed`."""
    bits = _mix_bits(row_hash ^ _mix_bits(seed + _GOLDEN_GAMMA))
    return float((np.int64(bits >> np.uint64(11)) + 1) * 2.0**-53)


@kernel
def _mix_bits(bits: np.uint64) -> np.uint64:
    """Apply the finalizer of SplitMix64 (Steele, Lea and Flood, 2014)."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@kernel
def _hash_value(bits: np.uint64, feature: int) -> np.uint64:
    """Hash the `bits` of a float64 together with its `feature` index. Zero hashes to 0."""
    if bits << np.uint64(1) == np.uint64(0):
        return np.uint64(0)
    return _mix_bits(bits + np.uint64(feature + 1) * _GOLDEN_GAMMA)


@kernel
def _hash_dense_rows(rows: Floats, hashes: Hashes) -> None:
    """Write the sum of each row's value hashes to `hashes`."""
    for row in range(rows.shape[0]):
        total = np.uint64(0)
        for feature in range(rows.shape[1]):
            total += _hash_value(np.float64(rows[row, feature]).view(np.uint64), feature)
        hashes[row] = total


@kernel
def _hash_sparse_rows(bits: Hashes, features: Ints, indptr: Ints, hashes: Hashes) -> None:
    """Write the sum of each CSR row's value hashes to `hashes`."""
    for row in range(len(hashes)):
        total = np.uint64(0)
        for entry in range(indptr[row], indptr[row + 1]):
            total += _hash_value(bits[entry], features[entry])
        hashes[row] = total


@kernel
def _fill_unique_indices(hashes: Hashes, order: Ints, first_indices: Ints, inverse: Ints) -> int:
    """Fill the results of `find_unique_hashes` from the sort `order`; return the unique count."""
    count = 0
    for row in order:
        if count and hashes[row] == hashes[first_indices[count - 1]]:
            first_indices[count - 1] = min(first_indices[count - 1], row)
        else:
            first_indices[count] = row
            count += 1
        inverse[row] = count - 1
    return count


@kernel
def _fill_uniforms(hashes: Hashes, seed: np.uint64, uniforms: Floats) -> None:
    for row in range(len(hashes)):
        uniforms[row] = hash_to_uniform(hashes[row], seed)


@kernel
def _fill_string_hashes(data: NDArray[np.uint8], offsets: Ints, hashes: Hashes) -> None:
    """Write a hash of each string's length and bytes to `hashes`."""
    for row in range(len(hashes)):
        state = np.uint64(offsets[row + 1] - offsets[row])
        for index in range(offsets[row], offsets[row + 1]):
            state = _mix_bits(state + np.uint64(data[index]) * _GOLDEN_GAMMA)
        hashes[row] = state


@kernel
def _compute_dense_checksum(bits: Hashes) -> np.uint64:
    """Return a weighted sum, modulo 2**64, of the bit patterns in a matrix."""
    feature_sums = np.zeros(bits.shape[1], np.uint64)
    for row in range(bits.shape[0]):
        for feature in range(bits.shape[1]):
            value = np.uint64(bits[row, feature])
            # The shift adds the high bits, since the low bits of a whole number are zero.
            feature_sums[feature] += value + (value >> np.uint64(32))
    checksum = np.uint64(0)
    for feature in range(len(feature_sums)):
        # Without a factor for each feature, all one-hot rows would have the same sum.
        checksum += feature_sums[feature] * (_mix_bits(np.uint64(feature + 1)) | np.uint64(1))
    return checksum
