import dataclasses

import numpy as np
import pytest
from matplotlib.text import Text

import facewarp as fw
from facewarp.io.images import read_rgb
from facewarp.recognition.embedding import compute_cells
from facewarp.recognition.preprocessing import AlignedFace
from facewarp.recognition.template import Template
from training import covers


def draw_mask(photo):
    image, face = read_rgb(photo), fw.locate(photo)
    landmarks = (complex(*point) for point in (face.left_eye, face.right_eye, face.mouth))
    covers.draw_mask(canvas := covers.Canvas(np.random.default_rng(0), image, *landmarks))
    return canvas.pixels.clip(0, 255).astype(np.uint8)


def get_texts(figure):
    return " ".join(text.get_text() for text in figure.findobj(Text))


@pytest.mark.parametrize("person", [0, 1])
def test_explain_sums_to_cosine_of_searched_embeddings(get_photo, person):
    with fw.Gallery() as gallery:
        gallery.add("enrolled", get_photo(0))
        match = gallery.identify(get_photo(person, 1))
        reference = gallery.snapshot().references.features.to_features()[0, :384]
    explanation = match.explain()  # after the gallery is closed
    assert explanation.similarity == pytest.approx(match.template.embedding @ reference, abs=2e-3)
    for contributions in explanation.contributions, explanation.reference_contributions:
        assert contributions.shape == (7, 7)
        assert contributions.sum() == pytest.approx(explanation.similarity, abs=1e-9)
    assert (explanation.similarity > 0.5) == (person == 0)
    assert not explanation.is_partial


def test_explain_ranks_regions_by_their_effect(get_photo):
    """Graying the cells with the highest contributions lowers the cosine more than graying the lowest ones."""
    for person in range(3):
        explanation = fw.compare(get_photo(person), get_photo(person, 1)).explain()
        reference = compute_cells(explanation.reference_image).sum((0, 1))
        inner = explanation.contributions[1:, 1:-1]
        cosines = []
        for is_selected in inner >= np.quantile(inner, 0.8), inner <= np.quantile(inner, 0.2):
            image = explanation.image.copy()
            image[16:, 16:-16][is_selected.repeat(16, 0).repeat(16, 1)] = 128
            embedding = compute_cells(image).sum((0, 1))
            cosines.append(embedding @ reference / np.linalg.norm(embedding) / np.linalg.norm(reference))
        assert cosines[0] < cosines[1] - 0.05


def test_explain_gives_hidden_cells_no_contribution(get_photo):
    unoccluded, masked = (fw.compare(get_photo(0), photo) for photo in (get_photo(0, 1), draw_mask(get_photo(0, 1))))
    explanation = masked.explain()
    assert not unoccluded.explain().hidden.any()
    assert explanation.hidden[5, 2:5].all()
    assert not explanation.hidden[:3].any()
    assert not explanation.contributions[explanation.hidden].any()
    assert len(masked.plot().axes[1].patches) == explanation.hidden.sum()


def test_template_omits_hidden_cells(portrait):
    face = AlignedFace.from_face(read_rgb(portrait), fw.locate(portrait))
    hidden_cells = np.indices((7, 7))[0] >= 4
    expected = compute_cells(face.aligned_crop)[:4].sum((0, 1))
    actual = Template.from_aligned_face(dataclasses.replace(face, hidden_cells=hidden_cells)).embedding
    np.testing.assert_allclose(actual, expected / np.linalg.norm(expected), atol=3e-4)


def test_plot_says_when_embedder_is_not_shown(get_photo):
    builtin, fused = (
        fw.compare(get_photo(0), get_photo(1), embedder)
        for embedder in (None, lambda face: compute_cells(face).sum((0, 1)))
    )
    assert fused.explain().is_partial
    assert "only the built-in network" in get_texts(fused.plot())
    texts = get_texts(builtin.plot())
    assert "only the built-in network" not in texts
    assert f"score {builtin.score:.1f}" in texts
    assert "threshold 2.7" in texts
