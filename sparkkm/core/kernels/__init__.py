"""NumPy and Numba routines that several algorithms share."""
