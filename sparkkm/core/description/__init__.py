"""Descriptions of fitted clusters: automatic names, and statistics of any columns by cluster."""
