"""Average-linkage clustering of templates, on a nearest-neighbor graph.

A node is a set of faces: at first one face, or an existing cluster. Each round partitions the graph into blocks of
bounded size, cuts SciPy's dendrogram of each block where the accept rule fails, and contracts the merged nodes. The
rounds end when every edge has been inside a block since its nodes last changed.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .._typing import Float32Array, FloatArray
from .._validation import resolve_n_jobs
from ..recognition.embedding import l2_normalize
from ..recognition.features import FeatureMatrix, References, RowIndices
from ..recognition.recognizer import Recognizer
from ..recognition.scoring import QUANTIZATION_SCALE, QuantizedEmbeddings, compute_score_threshold, quantize_embeddings
from ..recognition.template import Template
from .neighbors import find_neighbors

_BLOCK_SIZE = 256  # in nodes
_CANNOT_LINK_DISTANCE = 1e12
_SEARCH_DIMENSIONS = np.s_[:, ::2]  # the graph only proposes pairs, and half of an embedding halves its cost
_CONVERSION_BATCH_SIZE = 4096


def cluster_templates(
    recognizer: Recognizer,
    templates: Sequence[Template],
    false_accept_rate: float,
    *,
    fixed_clusters: Sequence[Sequence[int]] = (),
    n_jobs: int | None = None,
) -> list[list[int]]:
    """Partition templates by identity. The partition does not depend on their order.

    Parameters
    ----------
    recognizer : Recognizer
        The one that made `templates`.
    templates : sequence of Template
    false_accept_rate : float
        Target rate at which a face joins another person's cluster.
    fixed_clusters : sequence of sequences of int
        Disjoint sets of indices. Each may grow, but is neither split nor merged with another of them.
    n_jobs : int, optional
        Number of threads.

    Returns
    -------
    clusters : list of list of int
        Indices into `templates`.
    """
    threshold = compute_score_threshold(false_accept_rate)
    thread_count = resolve_n_jobs(n_jobs)
    # Sorting by a digest makes ties independent of the input's order.
    order = sorted(
        range(len(templates)), key=lambda index: hashlib.sha256(templates[index].embedding.tobytes()).digest()
    )
    if not order:
        return []
    labels = np.arange(len(order))
    is_fixed = np.zeros(len(order), bool)
    ranks = np.argsort(order)
    for indices in fixed_clusters:
        rows = ranks[list(indices)]
        labels[rows] = rows.min()
        is_fixed[rows] = True
    graph = _Graph([templates[index] for index in order], labels, is_fixed)
    linker = _Linker(recognizer, graph, threshold, gallery_size=max(1, len(graph.members) - 1))
    changed_nodes = np.flatnonzero(~is_fixed)
    while True:
        graph.add_neighbor_edges(changed_nodes, thread_count)
        if not (blocks := list(graph.take_blocks())):
            break
        changed_nodes = graph.contract([group for block in blocks for group in linker.iter_merges(block)])
    return [[order[row] for row in graph.members[node]] for node in sorted(graph.members)]


def compute_typicality(templates: Sequence[Template]) -> Float32Array:
    """Return each template's mean cosine to all of `templates`, of shape (N,). It does not depend on their order."""
    embeddings = quantize_embeddings(np.array([template.embedding for template in templates]))
    products = np.einsum("nd,d->n", embeddings, embeddings.sum(0, dtype=np.int64))
    return np.asarray(products / (len(embeddings) * QUANTIZATION_SCALE**2), np.float32)


def _normalize_embeddings(embeddings: QuantizedEmbeddings) -> QuantizedEmbeddings:
    batches = np.split(embeddings, range(_CONVERSION_BATCH_SIZE, len(embeddings), _CONVERSION_BATCH_SIZE))
    return np.vstack([quantize_embeddings(l2_normalize(batch.astype(np.float32))) for batch in batches])


def _list_matrices(faces: References) -> list[FeatureMatrix]:
    return [matrix for matrix in (faces.features, faces.external_features) if matrix is not None]


def _stack_templates(templates: list[Template]) -> References:
    """Return `References.from_templates`, without its floating-point copies of all the rows at once."""
    faces = References.from_templates(templates[:1]).select_rows(np.zeros(len(templates), np.intp))
    for start in range(0, len(templates), _CONVERSION_BATCH_SIZE):
        rows = slice(start, start + _CONVERSION_BATCH_SIZE)
        batch = References.from_templates(templates[rows])
        for matrix, values in zip(_list_matrices(faces), _list_matrices(batch), strict=True):
            matrix[rows] = values
    return faces


class _Graph:
    """The nodes, and the edges that have not been tested.

    A node's number is the lowest row of its faces. That row of `means` holds the mean of their feature records.
    """

    def __init__(self, templates: list[Template], labels: RowIndices, is_fixed: NDArray[np.bool_]) -> None:
        self.is_fixed = is_fixed.copy()
        self.members: dict[int, list[int]] = {}
        for row, node in enumerate(labels.tolist()):
            self.members.setdefault(node, []).append(row)
        self._faces = _stack_templates(templates)
        self.means = self._faces.select_rows(np.arange(len(templates)))
        self._edges = np.zeros((0, 2), np.intp)
        self._edge_weights = np.zeros(0, np.float32)
        for node, rows in self.members.items():
            if len(rows) > 1:
                self._update_mean(node)

    def add_neighbor_edges(self, query_nodes: RowIndices, thread_count: int) -> None:
        if len(query_nodes):
            nodes = np.array(sorted(self.members))
            vectors = _normalize_embeddings(self.means.features.embeddings[_SEARCH_DIMENSIONS][nodes])
            edges, weights = find_neighbors(vectors, np.isin(nodes, query_nodes), thread_count)
            self._edges = np.vstack([self._edges, nodes[edges]])
            self._edge_weights = np.append(self._edge_weights, weights)
        is_mergeable = (self._edges[:, 0] != self._edges[:, 1]) & ~self.is_fixed[self._edges].all(1)
        self._keep_edges(is_mergeable)

    def take_blocks(self) -> Iterator[list[int]]:
        """Join nodes along the strongest edges, up to `_BLOCK_SIZE`, and remove the edges inside each block."""
        components = {node: [node] for node in np.unique(self._edges).tolist()}
        roots = list(range(len(self.is_fixed)))
        for first, second in self._edges[np.argsort(-self._edge_weights, kind="stable")].tolist():
            root, other = roots[first], roots[second]
            if root != other and len(components[root]) + len(components[other]) <= _BLOCK_SIZE:
                if len(components[root]) < len(components[other]):
                    root, other = other, root
                for node in components[other]:
                    roots[node] = root
                components[root] += components.pop(other)
        edge_roots = np.array(roots)[self._edges]
        self._keep_edges(edge_roots[:, 0] != edge_roots[:, 1])
        return (sorted(nodes) for nodes in components.values() if len(nodes) > 1)

    def contract(self, groups: list[list[int]]) -> RowIndices:
        """Merge each group of nodes into its lowest one, and return those."""
        targets = np.arange(len(self.is_fixed))
        for group in groups:
            node = targets[group] = min(group)
            self.members[node] = sorted(row for other in group for row in self.members.pop(other))
            self.is_fixed[node] = self.is_fixed[group].any()
            self._update_mean(node)
        self._edges = targets[self._edges]
        return np.array(list(map(min, groups)), np.intp)

    def _keep_edges(self, mask: NDArray[np.bool_]) -> None:
        self._edges = self._edges[mask]
        self._edge_weights = self._edge_weights[mask]

    def _update_mean(self, node: int) -> None:
        rows = self.members[node]
        for means, faces in zip(_list_matrices(self.means), _list_matrices(self._faces), strict=True):
            means.embeddings[node] = np.rint(faces.embeddings[rows].mean(0))
            means.stats[node] = faces.stats[rows].mean(0)


@dataclass(frozen=True)
class _Linker:
    """Average linkage within one block."""

    recognizer: Recognizer
    graph: _Graph
    threshold: float
    gallery_size: int

    def iter_merges(self, nodes: list[int]) -> Iterator[list[int]]:
        """Yield the groups of two or more `nodes` that show one person."""
        from scipy.cluster import hierarchy
        from scipy.spatial.distance import squareform

        similarities = squareform(self._compute_similarities(nodes), checks=False)
        max_similarity = similarities.max()
        if not self._is_accepted(np.array([max_similarity])).any():
            return
        is_fixed = self.graph.is_fixed[nodes]
        cannot_link = squareform(is_fixed[:, None] & is_fixed, checks=False)
        dendrogram = hierarchy.average(np.where(cannot_link, _CANNOT_LINK_DISTANCE, max_similarity - similarities))
        heights = dendrogram[:, 2][dendrogram[:, 2] <= np.ptp(similarities) + 1]  # without the forbidden merges
        if len(accepted_heights := heights[self._is_accepted(max_similarity - heights)]):
            labels = hierarchy.fcluster(dendrogram, accepted_heights[-1], "distance")
            for label in np.flatnonzero(np.bincount(labels) > 1):
                yield [nodes[index] for index in np.flatnonzero(labels == label)]

    def _is_accepted(self, similarities: FloatArray) -> NDArray[np.bool_]:
        scores = self.recognizer.score_pairs(similarities.astype(np.float32), self.gallery_size)
        return np.asarray(scores >= self.threshold)

    def _compute_similarities(self, nodes: list[int]) -> FloatArray:
        """Return the mean similarity of one node's faces to the other's normalized mean, in the higher direction.

        Normalizing both means would also amplify what two similar people share, and merge their clusters.
        """
        means = self.graph.means.select_rows(np.array(nodes))
        centroids = self.graph.means.select_rows(np.array(nodes))
        is_merged = np.array([len(self.graph.members[node]) > 1 for node in nodes])
        for matrix in _list_matrices(centroids):
            matrix.embeddings[is_merged] = _normalize_embeddings(matrix.embeddings[is_merged])
        similarities = self.recognizer.compute_similarities(centroids, means)
        return np.maximum(similarities, similarities.T, dtype=np.float64)
