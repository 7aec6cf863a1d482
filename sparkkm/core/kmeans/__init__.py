"""k-means. `fit` runs two phases.

1. A search on the sample: `initialization` and `split_merge`, repeated by `sample_search`. For
   large k, the `partitioned` search replaces it.
2. Lloyd's algorithm on all rows (`lloyd`), which alternates a pass (`aggregator`) and a center
   update (`update`, `boundary`, `relocation`).
"""
