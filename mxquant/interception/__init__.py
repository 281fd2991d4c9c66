"""Seeing the matrix products of an unchanged model, for `simulate` and the accuracy tools. Start at `mode`."""
