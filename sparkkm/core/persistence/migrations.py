"""Upgrades of a stored model description, one for each format version.

A migration adds only the keys that its next version introduced, so a key that is missing from
the stored data stays missing, and fails validation.
"""

from collections.abc import Callable
from typing import Any

from sparkkm.core.persistence.schema import FORMAT_VERSION, SchemaError

Description = dict[str, Any]


def _migrate_version_1(description: Description) -> Description:
    """Version 1 matched categories exactly, and scaled by an offset and a scale alone."""
    added: Description = {
        "exactColumns": [name for name, _, _ in description["columns"]],
        "declaredColumns": [],
        "missing": [],
        "order": None,
        "names": [],
        "labels": [],
        "runs": [],
        "limits": None,
        "outliers": None,
    }
    if description["scales"] is not None:
        feature_count = len(description["scales"])
        added["knees"] = [0.0] * feature_count
        added["clips"] = [None] * feature_count
        added["factors"] = [1.0] * feature_count
    return added | description


def _migrate_version_2(description: Description) -> Description:
    """Version 2 omitted the keys of an absent scaler, and broke ties by the node's index."""
    added: Description = {"timeZones": [], "levels": [], "inheritedPhrases": None}
    added["featureMoments"] = None
    added["rmsDistances"] = None
    added["locations"] = None
    added["matrixWidth"] = None
    added["isScalerImported"] = False
    if description["scales"] is None:
        added |= dict.fromkeys(("offsets", "knees", "clips", "factors"))
    if (constraints := description["limits"]) is not None:
        seeds = list(range(len(constraints["prices"])))
        description = description | {"limits": {"tieBreakSeeds": seeds} | constraints}
    return added | description


# By the version that each one reads.
_MIGRATIONS: dict[int, Callable[[Description], Description]] = {
    1: _migrate_version_1,
    2: _migrate_version_2,
}


def migrate_description(description: Description, version: int) -> Description:
    """Return `description`, which was stored in format `version`, in the current format."""
    try:
        for source_version in range(version, FORMAT_VERSION):
            description = _MIGRATIONS[source_version](description)
    except KeyError as error:
        raise SchemaError(f"the key {error} is missing") from None
    except (TypeError, ValueError):
        raise SchemaError(f"'model' does not have the layout of version {version}") from None
    return description
