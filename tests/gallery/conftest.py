import shutil

import numpy as np
import pytest

import facewarp as fw
from facewarp.io.images import read_image


@pytest.fixture(scope="session")
def make_variant(portrait):
    """Return a function from a seed to an image of the portrait's subject. No two seeds give equal pixels."""
    image = read_image(portrait)[::2, ::2]

    def make_image(seed):
        noise = np.random.default_rng(seed).normal(0, 3, image.shape)
        return np.clip(np.roll(image, seed % 7, axis=1) * 0.9 + noise, 0, 255).astype(np.uint8)

    return make_image


@pytest.fixture
def path(tmp_path):
    return tmp_path / "people.facewarp"


@pytest.fixture(scope="session")
def six_people_path(get_photo, tmp_path_factory):
    path = tmp_path_factory.mktemp("gallery") / "people.facewarp"
    with fw.Gallery(path) as gallery:
        for subject in range(6):
            gallery.add(str(subject), get_photo(subject))
    return path


@pytest.fixture
def gallery(six_people_path, path):
    """A gallery at `path` with the ids "0" to "5"."""
    with fw.Gallery(shutil.copy(six_people_path, path)) as gallery:
        yield gallery
