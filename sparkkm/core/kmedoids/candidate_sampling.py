"""Sampling the rows that may become medoids, under `candidateCol` or constraints."""

from dataclasses import dataclass, replace

import numpy as np

from sparkkm.core.config import FitConfig
from sparkkm.core.data.locations import TablePipeline
from sparkkm.core.data.sampling import SampleSize
from sparkkm.core.engine.accumulators import CompositeBuffer, Sum
from sparkkm.core.engine.aggregator import Aggregator
from sparkkm.core.kernels.arrays import Ints
from sparkkm.core.kernels.block import Block
from sparkkm.core.kernels.hashing import hash_to_uniforms
from sparkkm.core.kernels.top_rows import TopKRows
from sparkkm.core.local_search.center_domains import DiscreteCentersTuning
from sparkkm.core.preprocessing.pipeline import FeaturePipeline
from sparkkm.core.tolerances import MIN_SAMPLING_WEIGHT
from sparkkm.errors import InfeasibleError, InputError


@dataclass
class _CandidateBuffer(CompositeBuffer):
    """The candidates that are kept so far, and how many of all candidates have a null capacity."""

    null_capacity_count: Sum[int]
    # Only with `capacityCol`: the candidates with the highest capacities.
    highest_capacity: TopKRows | None
    # Created for the first block, on which the sample size depends.
    sampled: TopKRows | None = None


@dataclass(frozen=True)
class CandidateSampleAggregator(Aggregator[_CandidateBuffer, Block]):
    """Collects the candidate rows, one for each group key.

    If they do not all fit in a sample, it draws them in proportion to their weights, and adds
    those with the highest capacities. Under distanceTable, only its `site_ids` are candidates.
    """

    config: FitConfig
    site_ids: Ints | None = None

    @staticmethod
    def from_pipeline(pipeline: FeaturePipeline, config: FitConfig) -> "CandidateSampleAggregator":
        """Return the aggregator for rows that `pipeline` transforms."""
        site_ids = pipeline.metric.site_ids if isinstance(pipeline, TablePipeline) else None
        return CandidateSampleAggregator(config, site_ids)

    def create_buffer(self) -> _CandidateBuffer:
        """Return an empty buffer for a sample of the medoid candidates.

        With capacityCol it also keeps the candidates of highest capacity, which a fit may need.
        """
        if not self.config.input.capacity_col:
            return _CandidateBuffer(Sum(0), None)
        spare_count = self.config.tuning.get(DiscreteCentersTuning).shortlist_size
        return _CandidateBuffer(Sum(0), TopKRows(self.config.k + spare_count))

    def add_block(self, buffer: _CandidateBuffer, block: Block) -> None:
        """Sample by weight the rows of `block` that may become medoids.

        With capacityCol, this also keeps those with the highest capacities, and counts nulls.
        """
        config = self.config
        if buffer.sampled is None:
            buffer.sampled = TopKRows(SampleSize(config.k, config.tuning).compute_row_count(block))
        assert block.attributes is not None
        candidates = block.take(block.attributes.is_candidate)
        if self.site_ids is not None:
            candidates = candidates.take(np.isin(candidates.values[:, 0], self.site_ids))
        weights = np.maximum(candidates.row_weights, MIN_SAMPLING_WEIGHT)
        random_keys = hash_to_uniforms(candidates.row_hashes, config.seed + 2)
        buffer.sampled.push_rows(candidates, weights / random_keys)
        if buffer.highest_capacity is not None:
            assert candidates.attributes is not None
            capacities = candidates.attributes.capacities
            is_null = np.isnan(capacities)
            buffer.null_capacity_count.add(int(candidates.sampling_weights[is_null].sum()))
            buffer.highest_capacity.push_rows(candidates, np.where(is_null, np.inf, capacities))

    def finish_result(self, buffer: _CandidateBuffer) -> Block:
        """Return the sampled medoid candidates, with one row for each must-link group.

        Raises InputError if a candidate's capacityCol is null and `capacity` is not set.
        """
        if null_count := buffer.null_capacity_count.value:
            require_default_capacity(self.config, f"{null_count:,} rows that may become medoids")
        collections = (buffer.sampled, buffer.highest_capacity)
        blocks = [top.get_sorted_rows()[0] for top in collections if top is not None]
        rows = Block.concatenate(blocks)
        return replace(rows, sampling_weights=np.ones(len(rows))).merge_must_link_groups()


def require_default_capacity(config: FitConfig, rows_description: str) -> None:
    """Raise InputError unless `capacity` is set, for some rows whose `capacityCol` is null."""
    if config.constraints.capacity is None:
        raise InputError(
            f"The capacity column '{config.input.capacity_col}' is null in {rows_description}. "
            "Fill it in, set capacity for them, or exclude them with candidateCol (--candidates)."
        )


def create_too_few_candidates_error(k: int, candidate_count: int) -> InfeasibleError:
    """Return the error for a fit of `k` medoids among only `candidate_count` candidates."""
    return InfeasibleError(
        f"k={k} needs as many medoids, and only {candidate_count:,} distinct rows may be one. "
        "Lower k, or allow more with candidateCol (--candidates)."
    )
