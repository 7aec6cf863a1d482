"""Bisecting k-means (Steinbach, Karypis and Kumar, 2000).

`fit` builds a tree on the sample (`growth`, `splitting`), and then updates its centers on all rows
(`iteration`). `pruning` cuts a fitted tree back to fewer clusters.
"""
