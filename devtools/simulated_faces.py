"""Simulated templates with known identities, for the tests and benchmarks of clustering."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from facewarp.recognition.embedding import l2_normalize
from facewarp.recognition.scoring import dequantize_embeddings, quantize_embeddings
from facewarp.recognition.template import Template

_MATED_COSINE_RANGE = 0.5, 0.8


def iter_simulated_templates(prototype: Template, photo_counts: Sequence[int], seed: int = 0) -> Iterator[Template]:
    """Yield ``photo_counts[n]`` templates for each person n, with the quality and cohort statistics of `prototype`.

    A person is a random direction. Each photo adds noise, so that mated cosines lie in `_MATED_COSINE_RANGE`.
    """
    rng = np.random.default_rng(seed)
    dimension = len(prototype.embedding)
    for photo_count in photo_counts:
        identity, *noise = l2_normalize(rng.standard_normal((1 + photo_count, dimension), np.float32))
        signal_fractions = rng.uniform(*_MATED_COSINE_RANGE, (photo_count, 1)).astype(np.float32)
        embeddings = l2_normalize(np.sqrt(signal_fractions) * identity + np.sqrt(1 - signal_fractions) * noise)
        yield from (replace_embedding(prototype, embedding) for embedding in embeddings)


def replace_embedding(prototype: Template, embedding: np.ndarray) -> Template:
    """Return a copy of `prototype` with another unit embedding."""
    return dataclasses.replace(prototype, embedding=dequantize_embeddings(quantize_embeddings(embedding)))
