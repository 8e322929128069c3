import pytest

from facewarp.errors import InputError
from facewarp.io.pts import read_pts


def test_read_pts_accepts_editor_formatting(tmp_path):
    (tmp_path / "a.pts").write_bytes(b"\xef\xbb\xbfversion: 1\r\nN_POINTS :  2\r\n\r\n{\r\n1\t2\r\n\r\n3.5, 4e1\r\n}")
    assert read_pts(tmp_path / "a.pts").tolist() == [1j, 2.5 + 39j]


@pytest.mark.parametrize(
    "text", ["", "1 2", "n_points: 2\n{ 1 2 }", "n_points: 1\n{ 1 x }", "n_points: 1\n{ 1 nan }", "n_points: 1\n{ 1 2"]
)
def test_read_pts_names_malformed_file(tmp_path, text):
    (tmp_path / "a.pts").write_text(text)
    with pytest.raises(InputError, match=r"a\.pts"):
        read_pts(tmp_path / "a.pts")
