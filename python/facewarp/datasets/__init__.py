"""Readers of the labels that accompany images: rosters, directory names and eye annotations."""
