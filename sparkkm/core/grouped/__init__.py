"""One model for each group of rows, as a wrapper over `core.training` and `core.model`.

A group's key is its values in groupCols. Its index is its position in the order of the keys.
"""
