import collections
import csv
import json
import shutil

import numpy as np
import pytest
from PIL import Image

import facewarp as fw
from facewarp.evaluation import PROTOCOLS, Rate, Sample, evaluate, read_protocol
from facewarp.evaluation.classifiers import crop_sample


def create_files(directory, names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


def get_numbers_by_group(samples, person):
    groups = collections.defaultdict(list)
    for sample in samples:
        if sample.person == person:
            groups[sample.group].append(int(sample.path.stem.replace("_", "-").split("-")[-1]))
    return groups


@pytest.mark.parametrize(
    ("protocol", "gallery", "probes"),
    [
        ("ar-occlusion", [1], {"sunglasses-1": [8], "scarf-1": [11], "sunglasses-2": [21], "scarf-2": [24]}),
        (
            "ar-expression",
            [1],
            {"smile-1": [2], "anger-1": [3], "scream-1": [4], "smile-2": [15], "anger-2": [16], "scream-2": [17]},
        ),
        ("ar-detected", [1, 2, 3, 4, 5, 6, 7], {"neutral": [14], "expression": [15, 16, 17], "light": [18, 19, 20]}),
    ],
)
def test_ar_protocols_select_published_images(tmp_path, protocol, gallery, probes):
    create_files(
        tmp_path, [name for n in range(1, 27) for name in (f"dbf{n // 14}/m-001-{n}.raw", f"W-001-{n:02}.BMP")]
    )
    create_files(tmp_path, [f"m-002-{n}.raw" for n in range(1, 14)])
    task = read_protocol(protocol, tmp_path)
    assert {sample.person for sample in task.gallery + task.probes} == {"m-001", "w-001"}
    for person in "m-001", "w-001":
        assert (get_numbers_by_group(task.gallery, person), get_numbers_by_group(task.probes, person)) == (
            {"": gallery},
            probes,
        )
    assert "missing image: 1" in task.notes[0] and task.differences[0] == "2 people, not 110"


def test_published_rates_appear_beside_measured_ones(tmp_path, make_texture, command):
    for person in 1, 2:
        for number in range(1, 18):
            make_texture(3 - person if number == 17 else person).save(tmp_path / f"M-00{person}-{number:02}.bmp")
    status, output, _ = command("--protocol", "ar-expression", tmp_path, "--crops", "--method", "zow")
    lines = [line.split(maxsplit=5) for line in output.splitlines()]
    assert status == 0 and lines[0][-1].split() == ["paper", "differences"]
    assert [line[:5] for line in lines[-2:]] == [
        ["zow", "scream-2", "2", "100.0%", "17.27%"],
        ["zow", "all", "12", "16.7%", "3.93%"],
    ]
    assert lines[-1][5].strip() == "2 people, not 110; given crops; inferred settings; free movement"
    task = read_protocol("ar-expression", tmp_path, crops=True)
    result = evaluate(task, {"zow": fw.WarpClassifier("zow", descriptor="grey"), "p2dw": "p2dw"}, band=1, every=2)
    assert result.get_published("zow", "error", "all") is None
    result.write_report(tmp_path / "report.html")
    assert "1 probe in 2; inferred settings; band 1" in (tmp_path / "report.html").read_text("utf-8")


def test_pie_protocol_reports_groups_and_poses(tmp_path, make_texture):
    for person in 0, 1:
        (directory := tmp_path / "oct_2000" / f"0400{person}" / "expression").mkdir(parents=True)
        create_files(directory, ["S_W_27.ppm", "N_N_27.ppm", "../illum/27_02.ppm"])
        for camera in 2, 5, 7, 9, 11, 14, 22, 25, 27, 29, 31, 34, 37:
            make_texture(1 if camera == 2 else person).save(directory / f"N_W_{camera:02}.ppm")
    create_files(tmp_path, ["04002/expression/N_N_27.ppm", "04003/illum/27_02.ppm"])
    task = read_protocol("pie-pose", tmp_path, crops=True)
    assert "missing image: 2" in task.notes[0]
    assert get_numbers_by_group(task.gallery, "04001") == {"": [27]}
    assert sorted(get_numbers_by_group(task.probes, "04001")["near-profile"]) == [2, 14, 22, 25, 31, 34]
    result = evaluate(task, "none")
    run = result["none"]
    assert run.settings["halves"]
    assert run.rates["error"] == {"near-profile": Rate(1, 12), "near-frontal": Rate(0, 12), "all": Rate(1, 24)}
    cameras = 22, 2, 25, 37, 5, 7, 9, 29, 11, 14, 31, 34
    assert list(run.pose_errors.items()) == [(f"c{camera:02}", Rate(int(camera == 2), 2)) for camera in cameras]
    assert result.as_dict()["methods"]["none"]["pose_errors"]["c02"]["percent"] == 50
    assert len({probe.pose for probe in task.subsample(2).probes}) == 12
    result.write_report(tmp_path / "report.html")
    assert "Accuracy by pose" in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("arguments", "threshold", "published", "differences"),
    [
        ([], 178, 2.46, []),
        (["--threshold", "none"], None, 6.79, []),
        (["--threshold", "90"], 90, 2.46, ["threshold 90"]),
    ],
)
def test_threshold_selects_table_4_column(
    tmp_path, make_texture, command, arguments, threshold, published, differences
):
    for person in 1, 2:
        for number in 1, 8, 11, 21, 24:
            make_texture(person).save(tmp_path / f"M-00{person}-{number:02}.bmp")
    _, output, _ = command("--protocol", "ar-occlusion", tmp_path, "--crops", "--method", "zow", "--json", *arguments)
    run = json.loads(output)["methods"]["zow"]
    assert run["settings"]["threshold"] == threshold
    assert run["rates"]["error"]["all"]["paper"] == published
    assert run["differences_from_paper"][4:] == differences


def test_eye_annotations_replace_detection(tmp_path):
    create_files(tmp_path, [f"cd/m-001-{n}.raw" for n in range(1, 27)])
    (tmp_path / "eyes.csv").write_text("file,xl,yl,xr,yr\ncd\\m-001-1.raw,1,2,30,4")
    task = read_protocol("ar-occlusion", tmp_path)
    assert task.gallery[0].eyes == ((1, 2), (30, 4)) and "1 of the 5" in task.notes[-1]


def test_crop_sample_aligns_eyes(tmp_path):
    image = np.zeros((200, 200), np.uint8)
    image[78:83, 68:73] = image[98:103, 118:123] = 255
    Image.fromarray(image).save(tmp_path / "dots.png")
    y, x = np.nonzero(crop_sample("eyes", Sample(tmp_path / "dots.png", eyes=((70, 80), (120, 100)))) > 100)
    assert (y.mean(), x[x < 68].mean(), x[x > 68].mean()) == pytest.approx((58, 38, 97), abs=0.7)


@pytest.mark.parametrize("framing", ["eyes", "box"])
def test_crop_sample_centers_face(portrait, framing):
    image = crop_sample(framing, Sample(portrait))
    face, width = fw.locate(image), image.shape[1]
    assert 0.31 < face.eye_distance / width < 0.5 and abs((face.left_eye[0] + face.right_eye[0]) / width - 1) < 0.12


def test_eye_protocols_read_annotations(tmp_path, portrait, command):
    canvas = Image.new("RGB", (768, 576), "grey")
    canvas.paste(Image.open(portrait), (100, 0))
    face = fw.locate(canvas)
    (xl, yl), (xr, yr) = eyes = face.left_eye, face.right_eye
    canvas.convert("L").save(tmp_path / "BioID_0007.pgm")
    (tmp_path / "BioID_0007.eye").write_text(f"#LX\tLY\tRX\tRY\n{xr}\t{yr}\t{xl}\t{yl}\n")

    canvas.save(tmp_path / "01-1m.jpg")
    contours = [complex(*eye) + 9 * 1j ** (k / 2) for eye in eyes[::-1] for k in range(8)]
    rows = [f"0 \t4 \t{z.real / 768} \t{z.imag / 576} \t0 \t0 \t1" for z in [0j] * 13 + contours + [0j] * 29]
    (tmp_path / "01-1m.asf").write_text("\n".join(["# number of model points", "58", "", *rows, "#", "01-1m.jpg"]))

    (tmp_path / "m-001-1.raw").write_bytes(b"".join(band.tobytes() for band in canvas.split()))
    (tmp_path / "points_22/m-001").mkdir(parents=True)
    points = f"{xl + 1} {yl + 1}\n{xr + 1} {yr + 1}\n" + "1 1\n" * 20
    (tmp_path / "points_22/m-001/m-001-01.pts").write_text(f"version: 1\nn_points: 22\n{{\n{points}}}\n")

    for protocol, paper in {"bioid-eyes": 96.1, "imm-eyes": 99.2, "ar-eyes": 97.5}.items():
        (probe,) = read_protocol(protocol, tmp_path).probes
        np.testing.assert_allclose(probe.eyes, eyes)
        _, output, _ = command("--protocol", protocol, tmp_path, "--pipeline", "paper", "--json")
        rate = json.loads(output)["methods"]["paper"]["rates"]["within_0.25"]["all"]
        assert (rate["percent"], rate["paper"]) == (100, paper)
    assert np.array_equal(probe.get_image(), canvas)


def test_bioid_protocol_runs_on_real_images(data, tmp_path):
    with (data / "eyes-bioid-pupils.csv").open() as file:
        for row in list(csv.DictReader(file))[::100]:
            path = tmp_path / row["file"].split("/")[1]
            Image.open(data / row["file"]).save(path.with_suffix(".pgm"))
            path.with_suffix(".eye").write_text("#LX\tLY\tRX\tRY\n{xr}\t{yr}\t{xl}\t{yl}\n".format(**row))
    assert evaluate(read_protocol("bioid-eyes", tmp_path), "default")["default"].rates["within_0.25"]["all"].count == 9


def test_lfw_protocol_reads_pairs_and_folds(tmp_path):
    create_files(tmp_path, [f"lfw/{name}/{name}_{n:04}.jpg" for name in ("Al_B_II", "Cy") for n in (1, 10)])
    (tmp_path / "pairs.txt").write_text("2\t1\nCy\t1\t10\nCy\t1\tAl_B_II\t10\nAl_B_II\t1\t10\nAl_B_II\t1\tCy\t1\n")
    probes = read_protocol("lfw-pairs", tmp_path / "lfw").probes
    assert [(p.partner.path.stem, p.path.stem, p.is_non_mated, p.fold) for p in probes] == [
        ("Cy_0001", "Cy_0010", False, 0),
        ("Cy_0001", "Al_B_II_0010", True, 0),
        ("Al_B_II_0001", "Al_B_II_0010", False, 1),
        ("Al_B_II_0001", "Cy_0001", True, 1),
    ]
    shutil.rmtree(tmp_path / "lfw/Cy")
    with pytest.raises(fw.InputError, match=r"line 2: there is no image Cy_0001\.jpg"):
        read_protocol("lfw-pairs", tmp_path)


def test_folders_protocol_enrolls_first_image(tmp_path):
    create_files(tmp_path, ["Ada/1.jpg", "Ada/2.jpg", "Ada/trip/3.jpg", "Bob/1.jpg", "loose.jpg"])
    task = read_protocol("folders", tmp_path)
    assert (get_numbers_by_group(task.gallery, "Bob"), get_numbers_by_group(task.probes, "Ada")) == (
        {"": [1]},
        {"": [2, 3]},
    )
    assert len(task.gallery + task.probes) == 4


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_protocol_rejects_other_layout(tmp_path, command, protocol):
    create_files(tmp_path, ["a.jpg"])
    status, _, message = command("--protocol", protocol, tmp_path)
    assert status == 2 and str(tmp_path) in message
    assert protocol in "".join(command("--help")[1].split())


def test_folders_protocol_accounts_for_every_file(tmp_path):
    create_files(tmp_path, ["Ada/0.docx", "Ada/1.jpg", "Ada/2.jpg", "Ada/notes.txt", "loose.jpg"])
    task = read_protocol("folders", tmp_path)
    assert [sample.path.name for sample in task.gallery + task.probes] == ["1.jpg", "0.docx", "2.jpg"]
    assert "loose.jpg" in task.notes[0] and "notes.txt" in task.notes[1]
