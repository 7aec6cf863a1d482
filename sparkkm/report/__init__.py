"""The HTML report of a fit, and its figures. Both are adapters over `core.model.FittedModel`."""
