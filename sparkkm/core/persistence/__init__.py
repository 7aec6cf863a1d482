"""The saved format: its `schema` and `migrations`, the `codec` of a model, and its `files`."""
