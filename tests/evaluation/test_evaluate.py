import json
import re
import subprocess
import sys

import pytest
from PIL import Image
from sklearn.decomposition import PCA
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.svm import SVC

import facewarp as fw
from facewarp.evaluation import Rate, classifiers, evaluate, read_task, runners


def test_evaluate_reports_rates_by_method_and_group(crops_task, command):
    status, output, _ = command(crops_task, "--crops", "--method", "default,ZOW", "--method", "none", "--json")
    methods = json.loads(output)["methods"]
    assert status == 0 and list(methods) == ["default", "zow", "none"]
    for run in methods.values():
        errors = {group: rate["percent"] for group, rate in run["rates"]["error"].items()}
        assert errors == {"moved": 0, "<b>mixed": 25, "all": 12.5}
    assert [run["settings"]["descriptor"] for run in methods.values()] == ["face", "paper", "paper"]


def test_ranks_match_classifier_neighbors(samples):
    task = read_task(samples / "orl.csv", crops=True)
    plain = [probe for probe in task.probes if probe.group == "plain"]
    task = type(task)("two each", "crops", tuple(plain[4::9]), task.gallery + tuple(plain[::18]))
    classifier = fw.WarpClassifier("none", descriptor="grey")
    trials = evaluate(task, {"grey": classifier}, ranks=5, n_jobs=2)["grey"].trials
    classifier.fit([sample.path for sample in task.gallery], [sample.person for sample in task.gallery])
    for trial, order in zip(trials, classifier.kneighbors([p.path for p in task.probes], 60)[1], strict=True):
        rank = list(dict.fromkeys(task.gallery[index].person for index in order)).index(trial.sample.person) + 1
        assert trial.rank == (rank if rank <= 5 else float("inf"))
    assert len({trial.rank for trial in trials}) > 2


def flatten_images(images):
    assert images.shape[1:] == (64, 64)
    return images.reshape(len(images), -1)


@pytest.mark.parametrize("people", [2, 4])
@pytest.mark.parametrize(
    "classifier",
    [
        KNeighborsClassifier(1),
        make_pipeline(PCA(), SVC()),
        make_pipeline(FunctionTransformer(flatten_images), KNeighborsClassifier(1)),
        make_pipeline(fw.DenseSIFT(step=4), fw.WarpClassifier()),
        GridSearchCV(fw.WarpClassifier(descriptor="grey", size=16), {"penalty": [5]}, cv=[([0, 1], [0])]),
    ],
)
def test_evaluate_accepts_any_classifier(crops_task, classifier, people):
    crops_task.write_text("\n".join(crops_task.read_text("utf-8").splitlines()[: 1 + 3 * people]), "utf-8")
    run = evaluate(read_task(crops_task, crops=True), {"mine": classifier}, ranks=people)["mine"]
    assert run.rates["error"]["moved"] == Rate(0, people) and run.rates["error"]["all"] == Rate(1, 2 * people)
    assert 1 < run.mistakes()[0].rank <= people and not hasattr(classifier, "classes_")


def test_evaluate_explains_classifier_and_rejects_non_classifiers(crops_task):
    task = read_task(crops_task, crops=True)
    run = evaluate(task, {"mine": KNeighborsClassifier(1)})["mine"]
    assert run.explain(run.mistakes()[0]).axes
    for wrong in PCA(), SVC, 3:
        with pytest.raises(fw.FacewarpError, match="classifier or pipeline"):
            evaluate(task, {"mine": wrong})


def test_shortlist_and_band_reach_applicable_methods(crops_task, command):
    _, output, _ = command(crops_task, "--crops", "--method", "zow,ctsdp", "--shortlist", 2, "--band", 3, "--json")
    runs = json.loads(output)["methods"].values()
    assert [(run["settings"]["shortlist"], run["settings"]["band"]) for run in runs] == [(2, None), (2, 3)]
    assert [run["rates"]["error"]["all"]["count"] for run in runs] == [1, 1]


def test_shortlist_leaves_no_warping_baseline_unchanged(samples):
    task = read_task(samples / "orl.csv", crops=True).subsample(8)
    expected = evaluate(task, "none")["none"].trials
    assert evaluate(task, "none", shortlist=1)["none"].trials == expected


def test_interrupted_run_logs_and_keeps_finished_methods(crops_task, command, monkeypatch):
    def interrupt_zow(runner, classifier):
        if runner.method == "zow":
            raise KeyboardInterrupt
        return run_crops(runner, classifier)

    run_crops = classifiers.run_crops
    monkeypatch.setattr(classifiers, "run_crops", interrupt_zow)
    monkeypatch.setattr(runners, "LOG_INTERVAL_SECONDS", 0)
    monkeypatch.setattr("os._exit", sys.exit)  # which the command calls if other tests have left threads
    status, output, log = command(crops_task, "--crops", "--method", "none,zow", "--jobs", 1)
    assert status == 130 and output.splitlines()[-1].split() == ["none", "all", "8", "12.5%"]
    assert "none: probing, 7 of 8, about 0:00:0" in log and "none: rank-1 error: moved 0.0% of 4" in log


def test_subsample_steps_within_groups(crops_task):
    probes = read_task(crops_task).subsample(2).probes
    assert [probe.path.stem for probe in probes] == ["0-1", "0-2", "2-1", "2-2"]


def test_unreadable_probe_is_reported_and_skipped(crops_task, command):
    (crops_task.parent / "1-1.png").write_bytes(b"")
    status, output, message = command(crops_task, "--crops", "--method", "none")
    assert status == 3 and "1-1.png: the file is empty" in message and "left out" in message
    assert output.splitlines()[-1].split() == ["none", "all", "7", "14.3%"]
    (crops_task.parent / "1-0.png").write_bytes(b"")
    assert command(crops_task, "--crops", "--method", "none")[:2] == (2, "")


@pytest.mark.parametrize(
    ("old", "new", "arguments", "message"),
    [
        ("0-1.png", "gone.png", [], "line 3: there is no file"),
        ("Ada,probe,moved", "Ada,test,moved", [], "line 3: role must be"),
        ("Ada,probe,moved", "Adah,probe,moved", [], "line 3: 'Adah' has no gallery row: did you mean 'Ada'"),
        ("Ada,probe,moved", "Ada,Probe,Stranger", [], "line 3: 'Ada' is in the gallery"),
        ("gallery", "probe", [], "no row has the role 'gallery'"),
        ("role", "part", [], "a task has the columns"),
        ("", "", ["--method", "zow,fast"], "'fast'"),
        ("", "", ["--method", "zow", "--embedder", "model.onnx"], "default method"),
        ("", "", ["--threshold", "none"], "paper's warping methods"),
        ("", "", ["--method", "zow", "--threshold", "high"], "'high'"),
        ("", "", ["--method", "zow", "--threshold", "-1"], "threshold must be"),
        ("", "", ["--pose"], "paper's warping methods"),
        ("", "", ["--shortlist", "3"], "paper's warping methods"),
        ("", "", ["--method", "zow", "--band", "3"], "that take one"),
        ("", "", ["--method", "zow,ctsdp", "--pose", "--band", "3"], "takes no band"),
        ("", "", ["--pipeline", "paper"], "takes --method"),
        ("", "", ["--jobs", "0"], "got 0"),
        ("", "", ["--report", "task.csv"], "end in .html"),
    ],
)
def test_invalid_input_prints_one_line(crops_task, command, old, new, arguments, message):
    crops_task.write_text(crops_task.read_text("utf-8").replace(old, new), "utf-8")
    status, output, errors = command(crops_task, "--crops", *arguments)
    assert (status, output) == (2, "") and message in errors and errors.count("\n") == 1


def test_report_is_self_contained_and_escaped(crops_task, command):
    report = crops_task.with_name("report.html")
    assert command(crops_task, "--crops", "--method", "default,zow", "--report", report)[0] == 0
    page = report.read_text("utf-8")
    assert "<b>" not in page and "&lt;b&gt;mixed" in page and "Ada came nearest to $\\x$." in page
    assert re.findall(r'(?:src|href)="([^;"]*)', page) == ["data:image/svg+xml", "data:image/jpeg", "data:image/jpeg"]


def test_eye_error_uses_worse_eye_and_counts_missed_faces(tmp_path, portrait):
    face = fw.locate(portrait)
    (xl, yl), (xr, yr), step = face.left_eye, face.right_eye, 0.08 * face.eye_distance
    Image.new("L", (99, 99)).save(tmp_path / "blank.png")
    rows = [f"{portrait},{xl},{yl},{xr},{yr + drop}" for drop in (0, step)] + ["blank.png,30,40,60,40"]
    (tmp_path / "eyes.csv").write_text("\n".join(["file,xl,yl,xr,yr", *rows]))
    result = evaluate(tmp_path / "eyes.csv")
    assert [trial.eye_error for trial in result["default"].trials] == pytest.approx([0, 0.08, float("inf")], abs=0.002)
    assert [groups["all"] for groups in result["default"].rates.values()] == [Rate(1, 3), Rate(2, 3), Rate(2, 3)]
    assert result["baseline"].rates["within_0.25"] == {"all": Rate(2, 3)}
    result.write_report(tmp_path / "eyes.html")
    assert "off by 0.08" in (tmp_path / "eyes.html").read_text("utf-8")


def test_help_imports_no_heavy_modules():
    run = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "facewarp", "--help"], capture_output=True, text=True
    )
    assert "evaluate" in run.stdout and "typer" in run.stderr
    assert not re.search(r"\| +(numpy|cv2|PIL|sklearn|matplotlib|joblib|jinja2)$", run.stderr, re.MULTILINE)


def test_closed_pipe_exits_without_traceback():
    code = "from facewarp.cli import output\nwhile True: output.print_line('x')"
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert b"Traceback" not in process.stderr.read() and process.wait() != 0


def test_read_task_distinguishes_namesakes_by_id(crops_task, command):
    rows = [f"{n:03};Иван;{n}-{i}.png;{role}" for n in (1, 2) for i, role in enumerate(["gallery", "probe"])]
    crops_task.write_bytes("\n".join(["Student ID;Name;Bild;Role", *rows]).encode("cp1251"))
    status, _, message = command(crops_task, "--crops", "--file-column", "Bild")
    assert status == 2 and "line 2" in message and "--encoding" in message
    assert command(crops_task, "--crops", "--file-column", "Bild", "--encoding", "cp1251", "--method", "none")[0] == 0
    task = read_task(crops_task, headings={"file": "Bild"}, encoding="cp1251")
    assert [sample.person for sample in task.gallery] == ["001", "002"]


def test_read_task_normalizes_whitespace(crops_task):
    crops_task.write_text("file,person,role\n0-0.png,Ada\xa0L,gallery\n0-1.png,Ada  L,probe", "utf-8")
    assert read_task(crops_task).probes[0].person == "Ada L"
