"""Clustering on simulated templates, whose identities are known."""

import numpy as np
import pytest

from devtools.simulated_faces import iter_simulated_templates, replace_embedding
from facewarp.clustering import linkage, neighbors
from facewarp.clustering.state import FaceRecord
from facewarp.gallery.detection import FaceSelector
from facewarp.gallery.identification import ProbeExtractor
from facewarp.library.selection import iter_diverse_faces
from facewarp.recognition.embedding import l2_normalize
from facewarp.recognition.recognizer import Recognizer
from facewarp.recognition.scoring import quantize_embeddings


@pytest.fixture(scope="module")
def prototype(portrait):
    return ProbeExtractor(Recognizer(), FaceSelector()).extract_main(portrait, None, None).template


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(linkage, "_BLOCK_SIZE", 40)
    monkeypatch.setattr(neighbors, "_TILE_SIZE", 64)


def compute_clusters(templates, **options):
    return sorted(map(sorted, linkage.cluster_templates(Recognizer(), templates, 0.002, n_jobs=1, **options)))


def create_arc(prototype, degrees):
    """Return templates on a great circle, at these angles."""
    axes = np.linalg.qr(np.random.default_rng(0).standard_normal((len(prototype.embedding), 2)))[0]
    return [replace_embedding(prototype, axes @ [np.cos(angle), np.sin(angle)]) for angle in np.radians(degrees)]


@pytest.mark.parametrize("query_step", [1, 3])
def test_find_neighbors_equals_brute_force(small_blocks, query_step):
    embeddings = quantize_embeddings(l2_normalize(np.random.default_rng(0).standard_normal((200, 384), np.float32)))
    is_query = np.arange(200) % query_step == 0
    edges, weights = neighbors.find_neighbors(embeddings, is_query, 1)
    products = embeddings.astype(np.int64) @ embeddings.T
    np.fill_diagonal(products, -(2**30))
    expected = np.sort(products[is_query])[:, -neighbors.NEIGHBOR_COUNT :]
    np.testing.assert_array_equal(np.sort(weights.reshape(expected.shape)), expected)
    np.testing.assert_array_equal(products[*edges.T], weights)


def test_cluster_templates_recovers_people_larger_than_block(prototype, small_blocks):
    photo_counts = [150, 45, 7, 2, 2] + [1] * 60
    expected = [rows.tolist() for rows in np.split(np.arange(sum(photo_counts)), np.cumsum(photo_counts)[:-1])]
    assert compute_clusters(list(iter_simulated_templates(prototype, photo_counts))) == expected


def test_cluster_templates_joins_bursts_larger_than_neighbor_count(prototype, small_blocks):
    templates = [template for template in iter_simulated_templates(prototype, [3, 1]) for _ in range(50)]
    assert compute_clusters(templates) == [list(range(150)), list(range(150, 200))]


def test_cluster_templates_ignores_order_of_ambiguous_faces(prototype, small_blocks):
    rng = np.random.default_rng(0)
    templates = create_arc(prototype, np.arange(0, 360, 3))
    expected = compute_clusters(templates)
    assert len(expected) > 1  # single linkage would chain them all
    for _ in range(3):
        order = rng.permutation(len(templates))
        assert (
            sorted(sorted(order[rows].tolist()) for rows in compute_clusters([templates[row] for row in order]))
            == expected
        )


def test_cluster_templates_never_merges_fixed_clusters(prototype):
    templates = create_arc(prototype, [0, 1, 10, 11, 2, 9])
    assert compute_clusters(templates) == [[0, 1, 2, 3, 4, 5]]
    assert compute_clusters(templates, fixed_clusters=[[0, 1], [2, 3]]) == [[0, 1, 4], [2, 3, 5]]


def test_cluster_templates_never_splits_fixed_cluster(prototype):
    assert compute_clusters(create_arc(prototype, [0, 90]), fixed_clusters=[[0, 1]]) == [[0, 1]]


def test_iter_diverse_faces_skips_duplicates_and_outlier(prototype):
    degrees = [0, 1, 2, 25, 26, 50, 51, 150]
    faces = [FaceRecord(angle, 1, 1, 1, None, "", (0, 0, 1, 1)) for angle in degrees]
    selected = iter_diverse_faces(faces, create_arc(prototype, degrees))
    assert sorted(face.id // 25 for face in selected) == [0, 1, 2]
