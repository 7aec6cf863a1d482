"""Refitting from a previous model: `warm_start` reuses its centers, and `alignment` its ids."""
