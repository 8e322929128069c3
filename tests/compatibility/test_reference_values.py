"""Embeddings, scores and warping energies of fixed inputs equal the stored values.

The eyes are given, so no value depends on the detector. After a deliberate change to a model or to the scoring, run
this file as a script to store the new values.
"""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import facewarp as fw

FIXTURES = Path(__file__).parents[1] / "fixtures"
VALUES_PATH = Path(__file__).with_name("reference_values.json")
EYES = {"hopper": ((111.2, 96.6), (152.6, 94.9)), "collins": ((93.5, 101.7), (136.4, 104.2))}
METHODS = "none", "zow", "p2dw", "fose", "tsdp", "ctsdp", "trws", "ctrws"

MIN_COSINE = 0.995  # the int8 network rounds differently on each instruction set
SCORE_TOLERANCE = 0.1
ENERGY_RELATIVE_TOLERANCE = 0.01  # descriptors are computed in floating point


def load_portrait(name):
    return np.array(Image.open(FIXTURES / f"{name}.png"))


def generate_probes():
    """Yield (name, image, eyes) for a mirrored, a dark grayscale and an occluded copy of each portrait."""
    for name, eyes in EYES.items():
        image = load_portrait(name)
        mirrored_eyes = [(image.shape[1] - 1 - x, y) for x, y in reversed(eyes)]
        occluded = image[:, ::-1].copy()
        occluded[130:175] = 90
        yield f"{name} mirrored", image[:, ::-1], mirrored_eyes
        yield f"{name} dark", image[..., 1] // 2, eyes
        yield f"{name} occluded", occluded, mirrored_eyes


def compute_embeddings():
    return {
        name: fw.embed(load_portrait(name), eyes=eyes).astype(float).round(4).tolist() for name, eyes in EYES.items()
    }


def compute_scores():
    with fw.Gallery() as gallery:
        for name, eyes in EYES.items():
            gallery.add(name, load_portrait(name), eyes=eyes)
        return {
            f"{name} against {candidate.person}": round(float(candidate.score), 3)
            for name, image, eyes in generate_probes()
            for candidate in gallery.identify(image, eyes=eyes).candidates
        }


def compute_kernel_energies():
    descriptors = np.frombuffer(hashlib.shake_128(b"descriptors").digest(3 * 12 * 14 * 32), np.uint8)
    probe, *references = descriptors.reshape(3, 12, 14, 32) // 8
    return {method: fw.energies(probe, references, method=method, threshold=340).tolist() for method in METHODS}


def compute_warp_energies():
    probe, reference = load_portrait("hopper")[60:180, 80:184], load_portrait("collins")[65:185, 63:167]
    return {method: float(fw.warp(probe, reference, method=method, size=(24, 20)).energy) for method in METHODS}


def read_expected(section):
    return json.loads(VALUES_PATH.read_text())[section]


def test_embed_matches_stored_embeddings():
    actual = compute_embeddings()
    for name, expected in read_expected("embeddings").items():
        assert np.dot(actual[name], expected) > MIN_COSINE, name


def test_identify_matches_stored_scores():
    assert compute_scores() == pytest.approx(read_expected("scores"), abs=SCORE_TOLERANCE)


def test_energies_equal_stored_energies():
    assert compute_kernel_energies() == read_expected("kernel_energies")


def test_warp_matches_stored_energies():
    assert compute_warp_energies() == pytest.approx(read_expected("warp_energies"), rel=ENERGY_RELATIVE_TOLERANCE)


if __name__ == "__main__":
    sections = {
        "scores": compute_scores(),
        "kernel_energies": compute_kernel_energies(),
        "warp_energies": compute_warp_energies(),
        "embeddings": compute_embeddings(),
    }
    lines = (f"  {json.dumps(section)}: {json.dumps(values)}" for section, values in sections.items())
    VALUES_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")
