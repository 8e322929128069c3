import numpy as np

from facewarp.localization import Face, align, outline


def test_matte_covers_person(photo, face):
    person = outline(photo, face)
    assert person.matte([262 + 240j, 262 + 90j, 150 + 480j, 400 + 480j]).min() > 0.8
    assert person.matte([40 + 150j, 470 + 120j, 460 + 280j, -5 + 500j]).max() < 0.2
    assert abs(person.crown[1] - 20) < 20 and not person.is_cut_off


def test_outline_reports_cut_off_head(photo, face):
    cut = outline(photo[100:], Face.from_eyes(*np.subtract([face.left_eye, face.right_eye], (0, 100)).tolist()))
    assert cut.is_cut_off and cut.crown[1] < -20


def test_aligned_matte_matches_aligned_image(photo, face):
    eyes, person = ((90, 150), (150, 150)), outline(photo, face)
    image = align(photo, face, (240, 320), eyes).pixels
    left, right = complex(*face.left_eye), complex(*face.right_eye)
    points = left + (right - left) / 60 * (np.arange(240) + 1j * np.arange(320)[:, None] - (90 + 150j))
    for pixels in image, image[..., 1].copy():
        matte = person.aligned_matte(pixels, eyes)
        assert 0 <= matte.min() < matte.max() <= 1
        assert np.abs(matte - person.matte(points))[30:].mean() < 0.04
