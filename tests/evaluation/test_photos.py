import json
import shutil

import pytest
from PIL import Image

import facewarp as fw
from facewarp.evaluation import Rate, evaluate, read_protocol


def test_photo_rates_match_gallery_results(get_photo, tmp_path):
    enrolled = range(1, 5)
    Image.new("RGB", (99, 99)).save(tmp_path / "blank.png")
    rows = [f"{get_photo(person)},{person},gallery," for person in enrolled]
    rows += [f"{get_photo(person, 1)},{person},probe,smile" for person in enrolled]
    rows += [f"{get_photo(1)},2,probe,mislabeled", "blank.png,1,probe,blank"]
    rows += [f"{get_photo(5)},,probe,stranger", f"{get_photo(4)},,probe,stranger"]
    (tmp_path / "task.csv").write_text("\n".join(["file,person,role,group", *rows]))
    result = evaluate(tmp_path / "task.csv", ["default", "zow"], ranks=3, n_jobs=2)

    with fw.Gallery() as gallery:
        for person in enrolled:
            gallery.add(str(person), get_photo(person))
        smiles = [gallery.identify(get_photo(person, 1)) for person in enrolled]
    run = result["default"]
    assert [trial.score for trial in run.trials[:4]] == pytest.approx([match.score for match in smiles])
    assert run.rates["named_rightly"]["all"] == Rate(sum(map(bool, smiles)), 6)
    assert run.rates["named_wrongly"]["all"] == Rate(1, 6)
    assert run.rates["strangers_named"] == {"stranger": Rate(1, 2)}
    assert run.rates["error"]["all"] == result["zow"].rates["error"]["all"] == Rate(2, 6)
    assert list(result["zow"].rates) == ["error"]

    result.write_report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert all(text in page for text in ("A non-mated probe was identified as 4.", "No face was found.", "ROC curve"))


def test_pair_rates_follow_lfw_protocol(get_photo, tmp_path, command):
    for person in 1, 2:
        for number in 1, 2:
            shutil.copy(get_photo(person, number - 1), tmp_path / f"P{person:03}_{number:04}.jpg")
    (tmp_path / "pairs.txt").write_text("2 1\nP001 1 2\nP001 1 P002 2\nP002 1 2\nP002 1 P001 2\n")
    status, output, _ = command("--protocol", "lfw-pairs", tmp_path, "--json", "--report", tmp_path / "report.html")
    rates = json.loads(output)["methods"]["default"]["rates"]
    assert status == 0 and rates["accuracy"]["all"]["percent"] == 100
    assert {group: rate["count"] for group, rate in rates["accepted"].items()} == {"same": 2, "different": 0}


def test_folders_protocol_handles_decomposed_names(tmp_path, portrait):
    (directory := tmp_path / "Zoe\u0308").mkdir()
    shutil.copy(portrait, directory / "1.jpg")
    Image.open(portrait).rotate(4).save(directory / "2.jpg")
    result = evaluate(read_protocol("folders", tmp_path))
    assert result["default"].rates["named_rightly"] == {"all": Rate(1, 1)}
