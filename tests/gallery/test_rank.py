import json

import numpy as np
import pytest
from gallery.helpers import execute_sql
from matplotlib.figure import Figure
from PIL import Image

import facewarp as fw
from facewarp.gallery import ranking


@pytest.fixture(scope="module")
def gallery_path(get_photo, tmp_path_factory):
    """Four people. Person 0 has two photos."""
    path = tmp_path_factory.mktemp("rank") / "people.facewarp"
    with fw.Gallery(path) as gallery:
        entries = [fw.Entry(subject, get_photo(subject), name=f"$Name {subject}") for subject in range(4)]
        gallery.add_all([*entries, fw.Entry(0, get_photo(0, 2))])
    return path


@pytest.fixture(scope="module")
def gallery(gallery_path):
    with fw.Gallery(gallery_path, preload=False) as gallery:
        yield gallery


@pytest.fixture(scope="module")
def full_ranking(gallery, get_photo):
    return gallery.rank(get_photo(0, 1))


@pytest.mark.parametrize("method", ["none", "zow", "p2dw", "fose", "tsdp", "ctsdp", "trws", "ctrws"])
def test_rank_puts_mated_person_first_with_each_method(gallery, get_photo, method):
    assert [candidate.person for candidate in gallery.rank(get_photo(2, 1), method, top=1)] == [2]


def test_rank_energies_equal_unpruned_kernel_on_public_crops(gallery, get_photo, full_ranking):
    assert sorted(candidate.person for candidate in full_ranking) == [0, 1, 2, 3]
    crops = [fw.crop(get_photo(0, 1)), *(candidate.crop for candidate in full_ranking)]
    probe, *references = fw.DenseSIFT("paper").transform(crops)
    expected = fw.energies(probe, references, "ctsdp", threshold=178, penalty=20, context=5) / 64**2
    np.testing.assert_allclose([candidate.energy for candidate in full_ranking], expected)
    assert list(expected) == sorted(expected)
    assert full_ranking.align(full_ranking[0]).energy / 64**2 == pytest.approx(expected[0])


def test_rank_reference_crop_resembles_crop_of_enrolled_photo(get_photo, full_ranking):
    (candidate,) = (candidate for candidate in full_ranking if candidate.person == 1)
    assert np.corrcoef(candidate.crop.ravel(), fw.crop(get_photo(1)).ravel())[0, 1] > 0.99


@pytest.mark.parametrize("batch_size", [2, 512])
def test_rank_pruning_and_batching_keep_first_people(gallery, get_photo, full_ranking, monkeypatch, batch_size):
    monkeypatch.setattr(ranking, "REFERENCE_BATCH_SIZE", batch_size)
    assert gallery.rank(get_photo(0, 1), top=2).candidates == full_ranking[:2]


def test_rank_uses_paper_pipeline_for_probe(gallery, get_photo):
    result = gallery.rank(get_photo(3, 1), "zow", pipeline="paper")
    assert result.face == fw.locate(get_photo(3, 1), pipeline="paper") != fw.locate(get_photo(3, 1))
    assert result[0].person == 3


def test_rank_needs_no_cache(gallery, get_photo, path):
    gallery.export(path)
    execute_sql(path, "DELETE FROM cache")
    with fw.Gallery(path, preload=False) as copy:
        assert copy.rank(get_photo(1, 1), "none")[0].person == 1
    assert execute_sql(path, "SELECT count(*) FROM cache") == [(0,)]


@pytest.mark.parametrize("options", [{"method": "sift"}, {"method": None}, {"top": 0}, {"pipeline": "other"}])
def test_rank_rejects_invalid_option(gallery, get_photo, options):
    with pytest.raises(fw.InputError, match=next(iter(options))):
        gallery.rank(get_photo(0), **options)


def test_rank_rejects_empty_gallery(get_photo):
    with fw.Gallery() as gallery, pytest.raises(fw.InputError, match="empty"):
        gallery.rank(get_photo(0))


def test_ranking_plot_has_one_labeled_row_per_candidate(full_ranking):
    labels = [ax.get_ylabel() for ax in full_ranking.plot(top=2).axes if ax.get_ylabel()]
    assert [label.splitlines()[0] for label in labels] == ["1. $Name 0", f"2. {full_ranking[1].name}"]
    figure = Figure()
    assert full_ranking.plot(ax=figure.subplots(), top=1) is figure


def test_rank_command_prints_candidates_and_succeeds_for_non_mated_probe(run_cli, gallery, gallery_path, get_photo):
    arguments = "rank", gallery_path, get_photo(9), "--method", "zow", "--top", 3
    rows = json.loads(run_cli(*arguments, "--json", "--plot", "warp.png"))
    expected = gallery.rank(get_photo(9), "zow", 3)
    assert [(row["rank"], row["person"], row["energy"]) for row in rows] == [
        (rank, candidate.person, round(candidate.energy, 3)) for rank, candidate in enumerate(expected, 1)
    ]
    assert run_cli(*arguments).split()[:5] == ["rank", "person", "energy", "source", "1"]
    with Image.open("warp.png") as image:
        assert image.width > 500
