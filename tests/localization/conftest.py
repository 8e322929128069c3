import numpy as np
import pytest

from facewarp.io.images import read_image
from facewarp.localization import locate


@pytest.fixture(scope="session")
def photo(portrait):
    pixels = np.array(read_image(portrait))
    pixels.flags.writeable = False
    return pixels


@pytest.fixture(scope="session")
def face(photo):
    return locate(photo)
