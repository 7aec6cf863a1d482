"""The data behind the heat map of `plot.profile`: exact means of the most important features."""

from dataclasses import dataclass

import numpy as np

from sparkkm.core.data.table import TableAdapter
from sparkkm.core.description.averages import compute_averages
from sparkkm.core.description.contrasts import compute_feature_importances
from sparkkm.core.description.effect_sizes import compute_effect_sizes
from sparkkm.core.kernels.arrays import Floats
from sparkkm.core.model import FittedModel
from sparkkm.core.preprocessing.columns import CATEGORY, TIME
from sparkkm.errors import InputError
from sparkkm.report.formatting import format_number, format_short_timestamp
from sparkkm.report.plot_data import find_largest_clusters, format_titles, list_given_names

_MAX_FEATURES = 10
_MAX_CLUSTERS = 25


@dataclass(frozen=True)
class ProfileData:
    """The largest clusters' means of the features that differ most among clusters.

    Attributes:
        titles: Each cluster's id, followed by its name if it was given one.
        feature_names: The name of each column of `means`.
        feature_kinds: The `Column.kind` of each column of `means`.
        means: Shape (clusters, features), in original units.
        effect_sizes: `means` minus the mean of all rows, in standard deviations.
        omissions: Phrases that say which clusters and features are left out.
    """

    titles: list[str]
    feature_names: list[str]
    feature_kinds: list[str]
    means: Floats
    effect_sizes: Floats
    omissions: list[str]

    @staticmethod
    def from_table(model: FittedModel, table: TableAdapter) -> "ProfileData":
        """Average the features over all rows of `table`, in one pass."""
        state = model.state
        if state.locations is not None:
            raise InputError(
                "A model with distanceTable has no features to profile. Use plot.scatter for its "
                "map, or model.describe for other columns."
            )
        schema = state.pipeline.schema
        names = schema.get_used_feature_names()
        kinds = schema.get_used_feature_kinds()
        importances = compute_feature_importances(state)
        features = np.sort(np.argsort(-importances, kind="stable")[:_MAX_FEATURES])
        clusters = find_largest_clusters(state.stats.sizes, _MAX_CLUSTERS)
        with model.open_dataset(table) as dataset:
            averaging = compute_averages(state.assigner, dataset.pipeline, features)
            averages = dataset.run_coroutine(averaging)
        means = averages.cluster_means[clusters]
        if state.pipeline.measure.input_spec.is_geographic:  # longitudes wrap around
            means = state.original_centers[np.ix_(clusters, features)]
        titles = format_titles(state.cluster_ids, list_given_names(state))
        omissions = []
        if len(features) < len(names):
            omissions.append(f"The {len(features)} of {len(names):,} features that differ most")
        if len(clusters) < len(titles):
            omissions.append(f"The {len(clusters)} largest of {len(titles):,} clusters")
        return ProfileData(
            titles=[titles[cluster] for cluster in clusters],
            feature_names=[names[feature] for feature in features],
            feature_kinds=[kinds[feature] for feature in features],
            means=means,
            effect_sizes=compute_effect_sizes(means, averages.overall_means, averages.overall_stds),
            omissions=omissions,
        )

    def format_mean(self, cluster: int, feature: int) -> str:
        """Format `means[cluster, feature]` as a timestamp, a percentage or a number."""
        mean = self.means[cluster, feature]
        if np.isnan(mean):
            return ""
        if self.feature_kinds[feature] == TIME:
            column = self.means[:, feature]
            return format_short_timestamp(mean, np.nanmax(column) - np.nanmin(column))
        if self.feature_kinds[feature] == CATEGORY:
            return f"{abs(mean):.0%}"
        return format_number(mean)
