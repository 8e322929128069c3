"""Unsupervised grouping of face templates, and the stored state of a photo library."""
