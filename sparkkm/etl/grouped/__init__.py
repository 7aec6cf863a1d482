"""The job's steps under `--group-by`, where each group of rows has a model of its own.

A group is identified by the text of its key, as `core.grouped.keys.format_keys` writes it.
"""
