"""The largest table of centers that a task can aggregate."""

from sparkkm.errors import InputError

# For k x features. A task's table of sums is then 1.7 GB, which admits 100,000 x 1,024.
MAX_CENTER_TABLE_ELEMENTS = 105_000_000


def check_center_table_size(
    center_count: int, feature_count: int, values_per_feature: int = 1
) -> None:
    """Raise InputError if a table of sums for `center_count` centers would not fit in a task.

    `values_per_feature` is the number of sums that the table holds for each center and feature.
    """
    limit = MAX_CENTER_TABLE_ELEMENTS // values_per_feature
    if center_count * feature_count > limit:
        raise InputError(
            f"k x features is {center_count:,} x {feature_count:,} (counting every restart and "
            f"every k to try), and the limit here is {limit:,}. Decrease k, or reduce the number "
            "of features first (for example with PCA)."
        )
