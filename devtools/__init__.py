"""Helpers that the tests, benchmarks and training scripts share. They are not part of the installed package."""
