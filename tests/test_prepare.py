"""`python -m bench.prepare`, on small archives in the published layouts."""

import gzip
import io
import tarfile
import zipfile
from collections import Counter

import numpy as np
import pytest

from bench.prepare import main
from facewarp.evaluation import read_task
from facewarp.io.images import encode_image, read_image
from facewarp.io.pts import read_pts


def encode_blank_image(width, height, format="JPEG"):
    return encode_image(np.tile(np.linspace(0, 255, width).astype(np.uint8), (height, 1)), format)


def make_zip(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def make_tar(files):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        for name, content in files.items():
            (member := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def make_downloads():
    studio, small, grey = (
        encode_blank_image(1350, 1350),
        encode_blank_image(250, 250),
        encode_blank_image(92, 112, "PPM"),
    )
    template = "2\n100.5\t200.5\n300.5\t400.5\n1\n0\n2\n0 1\n"  # the lines that join the points follow them
    views = {f"views/{person}_{view}.jpg": studio for person in ("001", "002") for view in ("01", "03", "06", "08")}
    lamps = "A+000E+00", "A+010E+00", "A+035E+15", "A+060E+20", "A-110E+15"
    markup = "version: 1\nn_points: 20\n{\n" + "".join(f"{10 * n} 50\n" for n in range(20)) + "}\n"
    return {
        "london/5047666.zip": make_zip({"views.zip": make_zip(views | {"views/001_03.tem": template})}),
        "canada/master.zip": make_zip({"stim/inst/canada/003f.jpg": studio, "stim/inst/other/004f.jpg": studio}),
        "orl/att_faces.zip": make_zip({f"s{person}/{n}.pgm": grey for person in (1, 2) for n in (1, 2, 3)}),
        "yaleb/CroppedYale.zip": make_zip(
            {f"CroppedYale/yaleB0{n}/yaleB0{n}_P00{lamp}.pgm": grey for n in "123" for lamp in (*lamps, "_Ambient")}
        ),
        "lfw/lfw.tgz": make_tar({f"lfw/{name}/{name}_000{n}.jpg": small for name in "ABC" for n in "12"}),
        "cfp/cfp-dataset.zip": make_zip(
            {
                f"cfp-dataset/Data/Images/{person}/{shot}.jpg": small
                for person in ("001", "002", "302")
                for shot in ("frontal/01", "frontal/02", "frontal/03", "profile/01")
            }
        ),
        "masks/rmfrd.zip": make_zip(
            {
                f"all/AFDB_{kind}face_dataset/{name}/0_{n}.jpg": small
                for kind in ("", "masked_")
                for name in "abcd"
                for n in range(4)
            }
        ),
        "bioid/faces.zip": make_zip({"BioID_0000.pgm": grey, "BioID_0000.eye": "#LX\tLY\tRX\tRY\n70\t51\t20\t52\n"}),
        "bioid/bioid_pts.zip": make_zip({"points_20/bioid_0000.pts": markup}),
        "fairface/images.zip": make_zip(
            {f"{name}.jpg": small for name in ("train/1", "train/40001", "val/1", "val/2")}
        ),
        "fairface/fairface_label_val.csv": (
            b"file,age,gender,race,service_test\nval/1.jpg,3-9,Male,Black,True\nval/2.jpg,0-2,Female,Indian,True\n"
        ),
        **{f"usps/zip.{part}.gz": gzip.compress((b"7.0" + b" -1" * 256 + b"\n") * 2) for part in ("train", "test")},
    }


def write_files(files, data_directory):
    for name, content in files.items():
        (data_directory / name).parent.mkdir(parents=True, exist_ok=True)
        (data_directory / name).write_bytes(content)


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("prepared")
    write_files(make_downloads(), root / "downloads")
    main([str(root / "downloads"), str(root / "data")])
    return root / "data"


@pytest.mark.parametrize(
    ("name", "enrolled", "groups", "shape"),
    [
        ("crops-london", 2, {"profile": 2, "smile": 2}, (126, 102)),
        ("photos-london", 1, {"smile": 1, "stranger": 1}, (675, 675)),
        ("crops-orl", 2, {"plain": 4, "eyes-covered": 2, "mouth-covered": 2}, (112, 92)),
        ("crops-yaleb", 3, {"light-25-51": 1, "light-51-77": 1, "light-over-77": 1}, (56, 46)),
        ("crops-lfw", 1, {"wild": 1}, (120, 100)),
        ("photos-lfw", 1, {"wild": 1, "stranger": 1}, (250, 250)),
        ("photos-cfp", 1, {"frontal": 1, "profile": 1, "stranger": 3}, (200, 200)),
        ("photos-masks", 1, {"bare": 2, "masked": 2, "stranger": 5}, (160, 160)),
    ],
)
def test_prepare_writes_readable_tasks(data_directory, name, enrolled, groups, shape):
    task = read_task(data_directory / f"{name}.csv", crops=name.startswith("crops"))
    assert (len(task.gallery), Counter(probe.group for probe in task.probes)) == (enrolled, groups)
    assert {read_image(sample.path).shape for sample in (*task.gallery, *task.probes)} == {shape}


def test_prepare_converts_annotations_and_labels(data_directory):
    np.testing.assert_allclose(read_pts(data_directory / "london/001_03.pts"), [50 + 100j, 150 + 200j])
    rows = [(data_directory / f"eyes-bioid-{marks}.csv").read_text().split()[1] for marks in ("pupils", "corners")]
    assert rows == ["bioid/BioID_0000.png,20.0,52.0,70.0,51.0,plain", "bioid/BioID_0000.png,95.0,50.0,115.0,50.0,plain"]
    assert (data_directory / "faces-fairface.csv").read_text().split()[1:] == ["fairface/2.jpg,0-2,Female,Indian"]
    names = [
        path.name for name in ("canada", "fairface-train", "fairface") for path in (data_directory / name).iterdir()
    ]
    assert names == ["003f.jpg", "1.jpg", "2.jpg"]
    assert np.load(data_directory / "usps.npz")["x_test"].shape == (2, 16, 16)


def test_prepare_skips_damaged_archive_without_leftovers(tmp_path, capsys):
    orl = make_downloads()["orl/att_faces.zip"]
    write_files({"orl/att_faces.zip": orl, "cfp/cut.zip": orl[:999], "lfw/wrong.zip": orl}, tmp_path / "downloads")
    with pytest.raises(SystemExit, match="1"):
        main([str(tmp_path / "downloads"), str(tmp_path / "data")])
    assert sorted(path.name for path in (tmp_path / "data").iterdir()) == ["crops-orl.csv", "orl", "orl-covered"]
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("cut.zip is damaged", "lfw: failed", "CroppedYale.zip"))
