"""Quantization to bytes and their products, against integer arithmetic in NumPy."""

import numpy as np
import pytest

from sparkkm.core.kernels import quantization
from sparkkm.core.kernels.quantization import QuantizedVectors, multiply_quantized


def make_vectors(rng, feature_count):
    """Return vectors whose products with themselves come closest to each limit of the kernel."""
    features = np.arange(feature_count)
    masks = [features >= 0, features & 2 == 0, features & 2 == 2, features < 2, features < 8]
    random_vectors = rng.standard_t(2, (9, feature_count))
    vectors = np.vstack([*masks, random_vectors, np.sign(random_vectors), 0 * features])
    return np.float32(np.vstack([vectors, -vectors]) * rng.lognormal(0, 3, (2 * len(vectors), 1)))


def get_codes(vectors, feature_count):
    codes = vectors.codes[: len(vectors.scales)]
    return codes.reshape(len(codes), -1)[:, :feature_count].astype(np.int64)


@pytest.mark.parametrize("feature_count", [1, 7, 64, 255, 256, 257, 384, 1030])
def test_multiply_quantized_extreme_vectors_equals_integer_product(feature_count, monkeypatch):
    rng = np.random.default_rng(feature_count)
    values = make_vectors(rng, feature_count)
    points = QuantizedVectors.from_values(values[:-1])
    rows = QuantizedVectors.from_values(values[:-3])
    products = get_codes(points, feature_count) @ get_codes(rows, feature_count).T
    terms = points.scales, rows.scales
    scores = multiply_quantized(points, rows, *terms)
    np.testing.assert_allclose(scores / np.outer(*terms), products + 1, rtol=1e-6, atol=1e-6)

    monkeypatch.setattr(quantization, "has_byte_instructions", lambda: False)
    np.testing.assert_array_equal(multiply_quantized(points, rows, *terms), scores)


@pytest.mark.parametrize("feature_count", [7, 384, 1030])
def test_from_values_errors_equal_norms_of_residuals(feature_count):
    values = make_vectors(np.random.default_rng(0), feature_count)
    vectors = QuantizedVectors.from_values(values)
    residuals = values - get_codes(vectors, feature_count) * vectors.scales[:, None].astype(float)
    differences = np.abs(vectors.errors - np.linalg.norm(residuals, axis=1))
    assert (differences <= 1e-6 * np.linalg.norm(values, axis=1)).all()


@pytest.mark.parametrize("feature_count", [64, 384, 3072])
def test_from_values_gaussian_error_is_at_most_two_and_a_half_percent(feature_count):
    values = np.random.default_rng(0).normal(size=(50, feature_count)).astype(np.float32)
    errors = QuantizedVectors.from_values(values).errors
    assert (errors < 0.025 * np.linalg.norm(values, axis=1)).all()


@pytest.mark.parametrize("value", [1e20, np.inf, np.nan])
def test_from_values_overflowing_vector_has_infinite_error(value):
    assert QuantizedVectors.from_values(np.full((1, 64), value, np.float32)).errors[0] == np.inf
