"""Every public entry point rejects a bad argument with a `FacewarpError`.

Each call below is valid. The test replaces one parameter at a time, of all that the signature has, with each bad value.
"""

import inspect
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pytest

import facewarp as fw
from facewarp import cards, evaluation, localization

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PHOTO = "photos/hopper.png"
EYES = (111.2, 96.6), (152.6, 94.9)
BAD_VALUES = {
    "None": None,
    "path with NUL": "a\0b.onnx",
    "list": ["a", "b"],
    "ragged list": [[1, 2], [3]],
    "ragged array": np.array([np.zeros(2), np.zeros(3)], object),
    "object": object(),
}


def get_face():
    return fw.Face.from_eyes(*EYES)


def get_crop():
    return np.arange(256, dtype=np.uint8).reshape(16, 16)


def get_descriptors():
    return np.zeros((4, 4, 8), np.uint8)


def fit_classifier():
    return fw.WarpClassifier("none", descriptor="sobel", size=None).fit([get_crop()], ["a"])


def scan_library():
    library = fw.Library("new.facewarp")
    library.scan("photos")
    return library


def create_and_fit(estimator_type):
    """Return a function with the estimator's signature. By scikit-learn's convention, only `fit` validates."""

    def fit(**parameters):
        estimator_type(**parameters).fit([get_crop()], ["a"])

    fit.__signature__ = inspect.signature(estimator_type)
    return fit


# For each entry point, a function from an open gallery to the callable and its valid arguments.
CALLS = {
    "Gallery": lambda gallery: (fw.Gallery, {"path": "people.facewarp"}),
    "load_embedder": lambda gallery: (fw.load_embedder, {"embedder": None}),
    "load_matte_model": lambda gallery: (localization.load_matte_model, {"matte_model": None}),
    "Gallery.add": lambda gallery: (gallery.add, {"person": 1906, "photo": PHOTO, "eyes": EYES}),
    "Gallery.add_all": lambda gallery: (gallery.add_all, {"entries": []}),
    "Entry": lambda gallery: (
        lambda person, photo, face=None, name=None, source=None, metadata=None: gallery.add_all(
            [fw.Entry(person, photo, face=face, name=name, source=source, metadata=metadata)]
        ),
        {"person": 1906, "photo": PHOTO},
    ),
    "Gallery.identify": lambda gallery: (gallery.identify, {"photo": PHOTO}),
    "Gallery.identify_all": lambda gallery: (gallery.identify_all, {"photo": PHOTO}),
    "Gallery.identify_each": lambda gallery: (gallery.identify_each, {"photos": [PHOTO]}),
    "Gallery.identify_video": lambda gallery: (gallery.identify_video, {"video": []}),
    "Gallery.identify_stream": lambda gallery: (gallery.identify_stream, {"frames": []}),
    "Gallery.verify": lambda gallery: (gallery.verify, {"person": 1906, "photo": PHOTO}),
    "Gallery.photos": lambda gallery: (gallery.photos, {}),
    "Gallery.metadata": lambda gallery: (gallery.metadata, {"person": 1906}),
    "Gallery.token": lambda gallery: (gallery.token, {"photo": 2}),
    "Gallery.set_name": lambda gallery: (gallery.set_name, {"person": 1906, "name": "Grace"}),
    "Gallery.set_metadata": lambda gallery: (gallery.set_metadata, {"person": 1906, "metadata": {}}),
    "Gallery.rename": lambda gallery: (gallery.rename, {"person": 1906, "new": 1907}),
    "Gallery.merge": lambda gallery: (gallery.merge, {"person": 1906, "into": "007"}),
    "Gallery.remove": lambda gallery: (gallery.remove, {"person": 1906}),
    "Gallery.remove_photo": lambda gallery: (gallery.remove_photo, {"photo": 2}),
    "Gallery.export": lambda gallery: (gallery.export, {"target": "copy.facewarp", "overwrite": True}),
    "Gallery.import_from": lambda gallery: (gallery.import_from, {"source": "export"}),
    "Gallery.audit": lambda gallery: (gallery.audit, {}),
    "Gallery.rank": lambda gallery: (gallery.rank, {"photo": PHOTO, "method": "none"}),
    "restore_gallery": lambda gallery: (
        fw.restore_gallery,
        {"gallery": "restored.facewarp", "backup": "people.facewarp", "overwrite": True},
    ),
    "Match.plot": lambda gallery: (gallery.identify(PHOTO).plot, {}),
    "compare": lambda gallery: (fw.compare, {"first": PHOTO, "second": PHOTO}),
    "cluster_faces": lambda gallery: (fw.cluster_faces, {"photos": [PHOTO]}),
    "Library": lambda gallery: (fw.Library, {"gallery": "people.facewarp"}),
    "Library.scan": lambda gallery: (fw.Library("new.facewarp").scan, {"sources": "photos"}),
    "Library.list_clusters": lambda gallery: (scan_library().list_clusters, {}),
    "Library.name_cluster": lambda gallery: (scan_library().name_cluster, {"cluster": 1, "person": "Grace"}),
    "Library.unname_cluster": lambda gallery: (scan_library().unname_cluster, {"cluster": 1}),
    "Library.merge_clusters": lambda gallery: (scan_library().merge_clusters, {"clusters": [1], "into": 1}),
    "Library.detach_faces": lambda gallery: (scan_library().detach_faces, {"faces": [1]}),
    "Library.erase_clusters": lambda gallery: (scan_library().erase_clusters, {"clusters": [1]}),
    "Library.forget_paths": lambda gallery: (scan_library().forget_paths, {"paths": "photos"}),
    "Library.write_report": lambda gallery: (scan_library().write_report, {"path": "clusters.html"}),
    "group_unknown": lambda gallery: (fw.group_unknown, {"matches": []}),
    "embed": lambda gallery: (fw.embed, {"photo": PHOTO}),
    "extract_template": lambda gallery: (fw.extract_template, {"photo": PHOTO}),
    "match_templates": lambda gallery: (
        fw.match_templates,
        {"template": (template := fw.extract_template(PHOTO)), "candidates": {"Grace": template}},
    ),
    "Template.from_bytes": lambda gallery: (fw.Template.from_bytes, {"data": fw.extract_template(PHOTO).to_bytes()}),
    "load_image": lambda gallery: (fw.load_image, {"image": PHOTO}),
    "locate": lambda gallery: (fw.locate, {"photo": PHOTO}),
    "locate_all": lambda gallery: (fw.locate_all, {"photo": PHOTO}),
    "locate_baseline": lambda gallery: (localization.locate_baseline, {"photo": PHOTO}),
    "normalize": lambda gallery: (fw.normalize, {"photo": PHOTO}),
    "crop": lambda gallery: (fw.crop, {"photo": PHOTO}),
    "quality": lambda gallery: (fw.quality, {"photo": PHOTO, "face": get_face()}),
    "close_up": lambda gallery: (localization.close_up, {"photo": PHOTO, "face": get_face()}),
    "CloseUp.visible": lambda gallery: (localization.close_up(PHOTO, get_face()).visible, {"points": [1j]}),
    "outline": lambda gallery: (localization.outline, {"photo": PHOTO, "face": get_face()}),
    "Outline.matte": lambda gallery: (localization.outline(PHOTO, get_face()).matte, {"points": [1j]}),
    "Outline.aligned_matte": lambda gallery: (
        localization.outline(PHOTO, get_face()).aligned_matte,
        {"aligned": fw.load_image(PHOTO), "eyes": EYES},
    ),
    "upright": lambda gallery: (localization.upright, {"photo": PHOTO, "face": get_face()}),
    "align": lambda gallery: (
        localization.align,
        {"photo": PHOTO, "face": get_face(), "size": (256, 300), "eyes": EYES},
    ),
    "token_layout": lambda gallery: (localization.token_layout, {"width": 240}),
    "Face.from_eyes": lambda gallery: (fw.Face.from_eyes, {"left": EYES[0], "right": EYES[1]}),
    "Face.plot": lambda gallery: (get_face().plot, {"photo": PHOTO}),
    "AppearanceModel.load": lambda gallery: (fw.AppearanceModel.load, {"path": "appearance.npz"}),
    "AppearanceModel.save": lambda gallery: (fw.AppearanceModel.shipped().save, {"path": "appearance.npz"}),
    "AppearanceModel.train": lambda gallery: (fw.AppearanceModel.train, {"photos": [PHOTO]}),
    "warp": lambda gallery: (fw.warp, {"probe": get_crop(), "reference": get_crop()}),
    "Alignment.apply": lambda gallery: (fw.warp(get_crop(), get_crop()).apply, {"image": get_crop()}),
    "Alignment.transfer": lambda gallery: (fw.warp(get_crop(), get_crop()).transfer, {"points": [[1, 2]]}),
    "warp_batch": lambda gallery: (fw.warp_batch, {"probe": get_crop(), "references": [get_crop()]}),
    "warp_costs": lambda gallery: (fw.warp_costs, {"costs": np.zeros((4, 4, 3, 3), int)}),
    "Alignment.plot": lambda gallery: (fw.warp(get_crop(), get_crop()).plot, {}),
    "energies": lambda gallery: (fw.energies, {"probe": get_descriptors(), "references": [get_descriptors()]}),
    "quantize": lambda gallery: (fw.quantize, {"values": np.eye(3)}),
    "DenseSIFT": lambda gallery: (create_and_fit(fw.DenseSIFT), {}),
    "DenseSIFT.transform": lambda gallery: (fw.DenseSIFT().transform, {"X": [get_crop()]}),
    "WarpClassifier": lambda gallery: (create_and_fit(fw.WarpClassifier), {"descriptor": "sobel"}),
    "WarpClassifier.from_paper": lambda gallery: (fw.WarpClassifier.from_paper, {"method": "zow"}),
    "WarpClassifier.fit": lambda gallery: (fit_classifier().fit, {"X": [get_crop()], "y": ["a"]}),
    "WarpClassifier.predict": lambda gallery: (fit_classifier().predict, {"X": [get_crop()]}),
    "WarpClassifier.kneighbors": lambda gallery: (fit_classifier().kneighbors, {"X": [get_crop()], "n_neighbors": 1}),
    "card_format": lambda gallery: (cards.card_format, {"name": "uk"}),
    "make_card": lambda gallery: (cards.make_card, {"photo": PHOTO}),
    "Card.save": lambda gallery: (cards.make_card(PHOTO).save, {"path": "card.jpg", "overwrite": True}),
    "make_cards": lambda gallery: (cards.make_cards, {"sources": "photos", "out": "cards", "roster": "roster.csv"}),
    "erase": lambda gallery: (cards.erase, {"folder": "office", "person": "1001"}),
    "read_corrections": lambda gallery: (cards.read_corrections, {"path": "eyes.csv"}),
    "evaluate": lambda gallery: (fw.evaluate, {"task": "task.csv"}),
    "Evaluation.write_report": lambda gallery: (fw.evaluate("task.csv").write_report, {"path": "report.html"}),
    "read_task": lambda gallery: (evaluation.read_task, {"path": "task.csv"}),
    "read_protocol": lambda gallery: (evaluation.read_protocol, {"name": "folders", "folder": "export"}),
}


@pytest.fixture
def gallery(tmp_path, monkeypatch):
    fixtures = Path(__file__).parent / "fixtures"
    monkeypatch.chdir(tmp_path)
    for name in "gallery-0.2.0.zip", "cards-0.2.0.zip":
        shutil.unpack_archive(fixtures / name)
    Path("photos").mkdir()
    (fixtures / "hopper.png").copy(PHOTO)
    Path("roster.csv").write_text("id\nhopper\n")
    Path("eyes.csv").write_text(f"file,xl,yl,xr,yr\n{PHOTO},111,97,153,95\n")
    Path("task.csv").write_text(f"file,person,role\n{PHOTO},a,gallery\n{PHOTO},a,probe\n")
    with fw.Gallery("people.facewarp") as opened:
        yield opened


def call_to_completion(function, arguments):
    result = function(**arguments)
    if isinstance(result, Iterator):
        list(result)
    elif isinstance(result, fw.Gallery):
        result.close()


@pytest.mark.parametrize("name", CALLS)
def test_entry_point_raises_only_facewarp_error(gallery, name):
    function, valid_arguments = CALLS[name](gallery)
    failures, rejection_count = [], 0
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD) or isinstance(parameter.default, bool):
            continue  # a flag takes any value that has a truth value
        for label, value in BAD_VALUES.items():
            if value is parameter.default:
                continue
            try:
                call_to_completion(function, valid_arguments | {parameter.name: value})
            except fw.FacewarpError:
                rejection_count += 1
            except Exception as error:
                failures.append(f"{parameter.name}={label}: {error!r}")
    assert not failures, "\n".join(failures)
    assert rejection_count or name == "Entry"  # `add_all` returns an entry's error


def test_sweep_covers_every_public_function():
    modules = fw, cards, evaluation, localization
    functions = {name for module in modules for name in module.__all__ if inspect.isfunction(getattr(module, name))}
    assert functions - CALLS.keys() == set()
