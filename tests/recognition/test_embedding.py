import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import facewarp as fw
from facewarp.io.images import read_image
from facewarp.recognition.embedding import compute_cells, l2_normalize
from facewarp.recognition.preprocessing import ALIGNED_SIDE, FACE_REGION, align_face, make_network_input


@given(st.integers(0, 255), st.integers(0, 255))
def test_network_input_stays_in_training_range(face_intensity, background_intensity):
    crops = np.full((1, ALIGNED_SIDE, ALIGNED_SIDE, 3), background_intensity, np.uint8)
    crops[0][FACE_REGION] = face_intensity
    assert np.abs(make_network_input(crops)).max() <= 1


@pytest.mark.parametrize("background", [0, 255])
@pytest.mark.parametrize("exposure", [1, 0.15])
def test_embedding_tolerates_background_and_exposure(portrait, background, exposure):
    original = align_face(read_image(portrait), fw.locate(portrait))
    modified = np.full_like(original, background)
    modified[FACE_REGION] = original[FACE_REGION]
    modified = (exposure * modified).round().astype(np.uint8)
    first, second = (l2_normalize(compute_cells(crop).sum((0, 1))) for crop in (modified, original))
    assert first @ second > 0.8


def test_identify_meets_lfw_tpir_without_false_positives(data):
    task = fw.evaluation.read_task(data / "photos-lfw.csv")
    references = {sample.person: sample.path for sample in task.gallery[:50]}
    mated = [probe for probe in task.probes if probe.person in references]
    non_mated = [probe for probe in task.probes if probe.is_non_mated][:50]
    with fw.Gallery() as gallery:
        gallery.add_all([fw.Entry(*item) for item in references.items()], strict=False)
        assert np.mean([gallery.identify(probe.path).person == probe.person for probe in mated]) >= 0.88
        assert not any(gallery.identify(probe.path) for probe in non_mated)
