"""The scikit-learn estimators."""

import dataclasses
import reprlib
from collections.abc import Sequence
from typing import Any, Literal, Protocol, Self

import numpy as np
import sklearn.exceptions
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassifierMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from ._validation import resolve_n_jobs, validate_integer
from .errors import InputError, InputTypeError
from .io.images import ImageLike
from .recognition.crop_index import DEFAULT_SHORTLIST, CropIndex
from .recognition.external import EmbedderSpec, load_embedder
from .recognition.recognizer import Recognizer
from .recognition.reranking import DEFAULT_WARP
from .warping.descriptors import (
    FACE_DESCRIPTOR,
    DescriptorSpec,
    Size,
    is_descriptor_array,
    load_gray_stack,
    resolve_descriptor,
    resolve_threshold,
    validate_image_sequence,
    validate_shape_hw,
)
from .warping.kernels import Descriptors, Energies, validate_array
from .warping.knn import KnnIndex
from .warping.params import Radius, Threshold, WarpParams, filter_method_params, get_paper_params, is_auto
from .warping.sift import Sift

_DEFAULT_SHAPE_HW = 64, 64
_DEFAULT_NEIGHBOR_COUNT = 5


class NotFittedError(InputError, sklearn.exceptions.NotFittedError):
    """An estimator was used before `fit`."""


class _ImageEstimator(BaseEstimator):
    """An estimator whose samples are images, not feature vectors."""

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array = False
        tags.input_tags.three_d_array = True
        return tags

    def _validate_fitted(self) -> None:
        try:
            check_is_fitted(self)
        except sklearn.exceptions.NotFittedError as error:
            raise NotFittedError(str(error)) from None


class DenseSIFT(TransformerMixin, _ImageEstimator):
    """Dense SIFT, reduced by PCA, L1-normalized and quantized to bytes, as `energies` takes it.

    Parameters
    ----------
    variant : {"root", "paper", "face"}, default "root"
        "root" is RootSIFT with a whitened PCA to 32 dimensions, and suits a threshold of 255. "paper" is Lowe's
        normalization with a plain PCA to 30, for a threshold of 178. "face" is "root" on a high-pass filtered log
        image, which is insensitive to side light, for a threshold of 400.
    size : int, (int, int) or None, default 64
        The side, or (height, width), to which `fit` and `transform` resize the images. None is the first image's
        size. As the `descriptor` of `warp` or `WarpClassifier`, their `size` applies instead.
    cell : int, default 2
        The side of each of a descriptor's 4×4 cells, from 1 to 32 pixels.
    step : int, default 1
        The distance between descriptors, from 1 to 32 pixels.
    refit : bool, default False
        Whether `fit` learns the PCA, as the paper does. Otherwise the bundled PCA is used, and `fit` is optional.
    n_jobs : int, optional
        The number of threads, by default every core.

    Attributes
    ----------
    sift_ : callable
        The fitted descriptor.

    Examples
    --------
    >>> DenseSIFT(step=2).fit_transform([np.eye(100)]).shape
    (1, 32, 32, 32)
    """

    def __init__(
        self,
        variant: str = "root",
        *,
        size: Size = 64,
        cell: int = 2,
        step: int = 1,
        refit: bool = False,
        n_jobs: int | None = None,
    ) -> None:
        self.variant = variant
        self.size = size
        self.cell = cell
        self.step = step
        self.refit = refit
        self.n_jobs = n_jobs

    def fit(self, X: Sequence[ImageLike], y: object = None) -> Self:
        """Learn the PCA from `X` if `refit` is set.

        Parameters
        ----------
        X : sequence of images
            Paths, bytes, PIL images or arrays, of any sizes.
        y : object
            Ignored.

        Returns
        -------
        self : DenseSIFT

        Raises
        ------
        InputError
            If a parameter is invalid, or an image can't be read.
        """
        sift = Sift(self.variant, self.cell, self.step)
        self.sift_ = sift.refit(load_gray_stack(validate_image_sequence("X", X), self.size)) if self.refit else sift
        return self

    def transform(self, X: Sequence[ImageLike]) -> Descriptors:
        """Compute the descriptors of each image.

        Parameters
        ----------
        X : sequence of images
            Paths, bytes, PIL images or arrays, of any sizes.

        Returns
        -------
        descriptors : ndarray of shape (n_images, ⌈height / step⌉, ⌈width / step⌉, C), dtype uint8
            C is 30 for the variant "paper", and otherwise 32.

        Raises
        ------
        InputError
            If a parameter is invalid, an image can't be read, or `refit` is set and `fit` has not been called.
        """
        return self._get_sift()(load_gray_stack(validate_image_sequence("X", X), self.size), self.n_jobs)

    def get_descriptor(self) -> Sift:
        """Return the descriptor that `warp` and `WarpClassifier` apply to the images that they have resized.

        Returns
        -------
        descriptor : callable
            It maps grayscale images, (N, H, W), to descriptors.

        Raises
        ------
        InputError
            If `size` is neither its default nor None, or `refit` is set and `fit` has not been called.
        """
        if validate_shape_hw(self.size) not in (_DEFAULT_SHAPE_HW, None):
            raise InputError(
                f"the size of a DenseSIFT has no effect on a descriptor, got {self.size!r}: "
                "pass size to warp or WarpClassifier"
            )
        return self._get_sift()

    def __sklearn_is_fitted__(self) -> bool:
        return not self.refit or hasattr(self, "sift_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.requires_fit = bool(self.refit)
        tags.transformer_tags.preserves_dtype = []
        return tags

    def _get_sift(self) -> Sift:
        self._validate_fitted()
        return self.sift_ if self.refit else Sift(self.variant, self.cell, self.step)


class NeighborIndex(Protocol):
    """A back end of `WarpClassifier`."""

    def find_nearest(
        self, probes: Sequence[ImageLike], k: int, n_jobs: int | None
    ) -> tuple[Energies, NDArray[np.intp]]:
        """Return the distances and the indices of each probe's `k` nearest references, each of shape (n_probes, k)."""


class WarpClassifier(ClassifierMixin, _ImageEstimator):
    """A nearest-neighbor classifier of images, by warping energy or by the face recognizer's similarity.

    Images are paths, bytes, PIL images or arrays, of any sizes. Arrays with more than four channels are uint8
    descriptors, so `DenseSIFT` can precede it in a pipeline. A parameter that would have no effect is an error.

    Parameters
    ----------
    method : str, default "ctsdp"
        As for `energies`.
    descriptor : str, DenseSIFT or callable, default "face"
        "face" selects the recognizer of `Gallery`, for face crops, with its own sizes and similarity, and
        re-ranks close candidates by warping. Any other value that `warp` accepts selects the paper's exact search by
        warping energy.
    threshold : int, "auto" or None, default "auto"
        As for `energies`. "auto" suits the descriptor, or is estimated from the references.
    penalty, warp_range, band, context, iterations
        As for `energies`. Displacements are in cells of the grid of descriptors.
    embedder : path or callable, optional
        With "face", an external embedding model: an ONNX file, or a function from an aligned crop to a vector.
    shortlist : int, "auto" or None, default "auto"
        The maximum number of references that are warped for each image. None is all. With "face" the embeddings select
        them, and otherwise a warp on a coarse grid does. "auto" is 48 with "face", and else all.
    size : int, (int, int) or None, default 64
        The side, or (height, width), to which images are resized. None is the first reference's size.
    refit : bool, default False
        Whether to learn SIFT's PCA from the references instead of using the bundled one.
    reverse : bool, default False
        Whether to warp the probe to each reference, instead of each reference to the probe.
    halves : bool, default False
        With `reverse`, whether to match each reference's left and right half too, for turned heads.
    prune : bool, default True
        Whether to abandon a pair once it can't be among the neighbors. It never changes the result.
    n_jobs : int, optional
        The number of threads, by default every core.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The sorted labels.
    reference_classes_ : ndarray of shape (n_references,)
        Each reference's index in `classes_`.
    index_ : object
        The back end, which holds the references.

    Examples
    --------
    >>> first, second = np.random.default_rng(0).integers(0, 256, (2, 64, 64), dtype=np.uint8)
    >>> WarpClassifier(descriptor="sift").fit([first, second], ["a", "b"]).predict([np.roll(second, 3, axis=0)])
    array(['b'], dtype='<U1')
    """

    def __init__(
        self,
        method: str = "ctsdp",
        *,
        descriptor: DescriptorSpec = "face",
        threshold: Threshold = "auto",
        penalty: int | None = None,
        warp_range: Radius | None = None,
        band: Radius | None = None,
        context: int = 1,
        iterations: int | None = None,
        embedder: EmbedderSpec | None = None,
        shortlist: int | Literal["auto"] | None = "auto",
        size: Size = 64,
        refit: bool = False,
        reverse: bool = False,
        halves: bool = False,
        prune: bool = True,
        n_jobs: int | None = None,
    ) -> None:
        self.method = method
        self.descriptor = descriptor
        self.threshold = threshold
        self.penalty = penalty
        self.warp_range = warp_range
        self.band = band
        self.context = context
        self.iterations = iterations
        self.embedder = embedder
        self.shortlist = shortlist
        self.size = size
        self.refit = refit
        self.reverse = reverse
        self.halves = halves
        self.prune = prune
        self.n_jobs = n_jobs

    @classmethod
    def from_paper(cls, method: str = "ctsdp", pose: bool = False, **overrides: Any) -> Self:
        """Create a classifier with the configuration of Pishchulin et al.

        Parameters
        ----------
        method : str, default "ctsdp"
            As for `energies`.
        pose : bool, default False
            Whether to use the configuration for pose variation, from their §5.3.
        **overrides
            Any parameters of the classifier. `shortlist` and `band` make the search much faster, and approximate.

        Returns
        -------
        classifier : WarpClassifier

        Raises
        ------
        InputError
            If `method` is unknown.
        """
        params = get_paper_params(method, pose)
        settings = filter_method_params(
            params.method,
            descriptor="paper",
            refit=True,
            threshold=params.threshold,
            penalty=params.penalty,
            warp_range=params.warp_range,
            context=params.context,
            reverse=pose,
            halves=pose,
        )
        return cls(params.method, **settings | overrides)

    def fit(self, X: Sequence[ImageLike], y: ArrayLike) -> Self:
        """Store the references.

        Parameters
        ----------
        X : sequence of images
            The references.
        y : array-like of shape (n_references,)
            Their labels.

        Returns
        -------
        self : WarpClassifier

        Raises
        ------
        InputError
            If an image can't be read, `y` doesn't match `X`, or a parameter is invalid or would have no effect.
        """
        references = validate_image_sequence("X", X)
        classes, reference_classes = _encode_labels(y, len(references))
        resolve_n_jobs(self.n_jobs)
        is_face = isinstance(self.descriptor, str) and self.descriptor == FACE_DESCRIPTOR
        build_index = _build_face_index if is_face and not is_descriptor_array(references[0]) else _build_energy_index
        self.index_: NeighborIndex = build_index(self, references)
        self.classes_ = classes
        self.reference_classes_ = reference_classes
        return self

    def kneighbors(
        self, X: Sequence[ImageLike], n_neighbors: int | None = None, return_distance: bool = True
    ) -> tuple[Energies, NDArray[np.intp]] | NDArray[np.intp]:
        """Find each image's nearest references. Ties go to the lower index.

        Parameters
        ----------
        X : sequence of images
            The probes.
        n_neighbors : int, optional
            The number of neighbors. The default is 5, or the number of references if that is less.
        return_distance : bool, default True
            Whether to return the distances.

        Returns
        -------
        distances : ndarray of shape (n_probes, n_neighbors)
            The energy per pixel, which is infinite for a reference outside the shortlist. With the descriptor "face",
            exp(-similarity). It is returned only with `return_distance`.
        indices : ndarray of shape (n_probes, n_neighbors)
            Indices of the references, nearest first.

        Raises
        ------
        InputError
            If the classifier is not fitted, an image can't be read, or `n_neighbors` is out of range.
        """
        self._validate_fitted()
        reference_count = len(self.reference_classes_)
        if n_neighbors is None:
            n_neighbors = min(_DEFAULT_NEIGHBOR_COUNT, reference_count)
        distances, indices = self._find_nearest(X, validate_integer("n_neighbors", n_neighbors, 1, reference_count))
        return (distances, indices) if return_distance else indices

    def decision_function(self, X: Sequence[ImageLike]) -> Energies:
        """Compute, for each image and class, the negated distance to that class's nearest reference.

        Parameters
        ----------
        X : sequence of images
            The probes.

        Returns
        -------
        scores : ndarray of shape (n_probes, n_classes) or (n_probes,)
            A class outside the shortlist scores 1 less than the worst one in it. For two classes, as elsewhere in
            scikit-learn, it is the second's score minus the first's.

        Raises
        ------
        InputError
            If the classifier is not fitted, or an image can't be read.
        """
        self._validate_fitted()
        distances, indices = self._find_nearest(X, len(self.reference_classes_))
        max_distances = distances.max(1, keepdims=True, where=np.isfinite(distances), initial=0)
        scores = np.full((len(distances), len(self.classes_)), -np.inf)
        probe_indices = np.arange(len(scores))[:, None]
        np.maximum.at(scores, (probe_indices, self.reference_classes_[indices]), -distances.clip(max=max_distances + 1))
        return scores[:, 1] - scores[:, 0] if len(self.classes_) == 2 else scores

    def predict(self, X: Sequence[ImageLike]) -> NDArray[Any]:
        """Return the label of each image's nearest reference. For open-set identification, use `Gallery`.

        Parameters
        ----------
        X : sequence of images
            The probes.

        Returns
        -------
        labels : ndarray of shape (n_probes,)

        Raises
        ------
        InputError
            If the classifier is not fitted, or an image can't be read.
        """
        self._validate_fitted()
        return self.classes_[self.reference_classes_[self._find_nearest(X, 1)[1][:, 0]]]

    def _find_nearest(self, X: Sequence[ImageLike], k: int) -> tuple[Energies, NDArray[np.intp]]:
        return self.index_.find_nearest(validate_image_sequence("X", X), k, self.n_jobs)


def _encode_labels(y: ArrayLike, reference_count: int) -> tuple[NDArray[Any], NDArray[np.intp]]:
    """Return the sorted distinct labels, and each label's index among them."""
    labels = validate_array("y", y)
    if labels.shape != (reference_count,):
        raise InputError(f"y must hold one label for each of the {reference_count} images, got shape {labels.shape}")
    if labels.dtype.kind == "f" and np.isnan(labels).any():
        raise InputError("y contains NaN")
    try:
        return np.unique(labels, return_inverse=True)
    except TypeError as error:
        raise InputTypeError(f"y must hold labels of one type ({error})") from error


def _build_params(options: WarpClassifier, threshold: Any) -> WarpParams:
    return WarpParams(
        options.method,
        threshold,
        options.penalty,
        options.warp_range,
        options.context,
        options.iterations,
        options.band,
    )


def _resolve_shortlist(shortlist: object, default: int | None) -> int | None:
    if is_auto(shortlist):
        return default
    return None if shortlist is None else validate_integer("shortlist", shortlist, 1)


def _build_face_index(options: WarpClassifier, references: Sequence[ImageLike]) -> CropIndex:
    """Validate the options of the back end for descriptor="face", and build it."""
    is_changed = {
        "size": validate_shape_hw(options.size) != _DEFAULT_SHAPE_HW,
        "refit": options.refit,
        "reverse": options.reverse,
        "halves": options.halves,
        "prune": not options.prune,
    }
    if unused := {name: getattr(options, name) for name, value in is_changed.items() if value}:
        raise InputError(f'{", ".join(is_changed)} need another descriptor than "face", got {unused}')
    params = _build_params(options, DEFAULT_WARP.threshold if is_auto(options.threshold) else options.threshold)
    if params.penalty is None and params.method not in ("none", "zow"):
        params = dataclasses.replace(params, penalty=DEFAULT_WARP.penalty)
    shortlist = _resolve_shortlist(options.shortlist, DEFAULT_SHORTLIST)
    return CropIndex(Recognizer(load_embedder(options.embedder)), references, params, shortlist, options.n_jobs)


def _build_energy_index(options: WarpClassifier, references: Sequence[ImageLike]) -> KnnIndex:
    """Validate the options of the back end that searches by warping energy, and build it."""
    params = _build_params(options, None)
    descriptor = resolve_descriptor(options.descriptor)
    if options.embedder is not None:
        raise InputError(f'embedder needs face crops and descriptor="face", got {reprlib.repr(options.embedder)}')
    if options.halves and options.band is not None:
        raise InputError(
            f"band would stretch a half over the whole image, got {options.band!r}: with halves, use a shortlist alone"
        )
    if options.refit and not isinstance(descriptor, Sift):
        raise InputError(f"refit needs a SIFT descriptor, got {reprlib.repr(options.descriptor)}")
    if descriptor is None or is_descriptor_array(references[0]):
        descriptor = None
        if validate_shape_hw(options.size) not in (_DEFAULT_SHAPE_HW, None):
            raise InputError(f"size has no effect on descriptors, which keep their own sizes, got {options.size!r}")
    if options.refit and isinstance(descriptor, Sift):
        descriptor = descriptor.refit(load_gray_stack(references, options.size))
    shortlist = _resolve_shortlist(options.shortlist, None)
    index = KnnIndex(descriptor, options.size, params, options.reverse, options.prune, shortlist)
    index.fit(references, options.halves, options.n_jobs)
    threshold = resolve_threshold(options.threshold, descriptor, index.views[0])
    index.params = dataclasses.replace(params, threshold=threshold)
    return index
