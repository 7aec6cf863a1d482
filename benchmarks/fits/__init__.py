"""The suite `fits`: warm fits beside the best peer for each kind of data."""
