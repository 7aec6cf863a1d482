"""The partitioned search, for a k x features so large that no sample on one machine would suffice.

`partitioning` divides the feature space into partitions, each with its fraction of the k centers.
`aggregator` shuffles rows to their partitions, and searches each in a task of its own. The centers
are then partitioned anew and the rows follow their centers, so that the next round optimizes across
the old boundaries. `search` is that loop, and `inverted_lists` speeds up its assignments.

A partition here is a region of the feature space, and not a partition of a Spark DataFrame.
"""
