"""Rebuild the models of the paper's localization pipeline: the part detectors and the appearance model."""

from pathlib import Path

import numpy as np

from ..command import create_parser, start_run
from ..labels import load_fairface_meshes, load_studio_meshes
from ..people import list_fairface_photos, list_studio_photos
from .backgrounds import make_backgrounds
from .faceless import list_faceless_photos
from .paper import select_frontal_faces, train_appearance, train_parts

MODELS = ["parts", "appearance"]


def main() -> None:
    """Run the command."""
    parser = create_parser(__doc__)
    parser.add_argument("--faceless", type=Path, required=True, help="a directory of photos of animals and objects")
    parser.add_argument("--only", nargs="+", choices=MODELS, default=MODELS, help="the models to rebuild")
    args = start_run(parser)
    paths = list_studio_photos(args.data) + list_fairface_photos(args.fairface)
    meshes = load_studio_meshes(args.data, args.work), load_fairface_meshes(args.fairface, args.teachers, args.work)
    faces = select_frontal_faces(paths, np.concatenate(meshes))
    if "parts" in args.only:
        train_parts(faces, make_backgrounds(list_faceless_photos(args.faceless), faces), args.out)
    if "appearance" in args.only:
        train_appearance(faces, args.out)


if __name__ == "__main__":
    main()
