"""Descriptors, warping energies, dense correspondence and nearest-neighbor search. None of it is specific to faces."""
