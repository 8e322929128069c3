"""Fit the PCA of each SIFT variant: python -m training.sift DATA --fairface DIR --teachers DIR --work DIR --out DIR"""

import numpy as np

from facewarp.imaging.geometry import to_xy
from facewarp.io.models import write_arrays
from facewarp.localization import Face, crop
from facewarp.recognition.reranking import CROP_SIDE
from facewarp.warping.descriptors import load_gray_stack
from facewarp.warping.sift import VARIANTS, Sift

from .command import create_parser, start_run
from .people import list_studio_photos
from .teachers import detect_landmarks

_PAPER_SIDE = 64


def main() -> None:
    args = start_run(create_parser(__doc__))
    photos = list_studio_photos(args.data)
    crops = []
    for photo, points in zip(photos, detect_landmarks(args.teachers, args.work, "studio", photos), strict=True):
        face = Face(to_xy(points[0]), to_xy(points[1]), to_xy(points[3:].mean()), (0, 0, 1, 1))
        if np.isfinite(points).all() and face.eye_distance > 0.6 * face.size:  # no profiles
            crops.append(crop(photo, face=face))
    arrays = {}
    for variant in VARIANTS:
        side = CROP_SIDE if variant == "face" else _PAPER_SIDE
        projection = Sift(variant).refit(load_gray_stack(crops, side)).projection
        assert projection
        arrays[f"{variant}_mean"], arrays[f"{variant}_matrix"] = projection
    write_arrays(args.out / "sift.npz", arrays, overwrite=True)


if __name__ == "__main__":
    main()
