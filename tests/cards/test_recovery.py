"""Each command is killed at each of its file operations, and the next command repairs the directory."""

import random
import shutil
from pathlib import Path

import pytest
from cards.helpers import (
    ADA_UPLOAD,
    IGNORED_CHECKS,
    blur_image,
    decide_upload,
    edit_row,
    list_cards,
    read_rows,
    read_stored_images,
    run_with_roster,
    write_upload,
)
from fault_injection import find_bytes, kill_at_each_operation, read_tree, requires_fork, sample_chunks

import facewarp as fw
from facewarp.cards import card_format, erase
from facewarp.cards.batch.run import register_plots
from facewarp.cards.batch.store import STORE_NAME, open_store
from facewarp.cards.review import ReviewSession
from facewarp.io import atomic

pytestmark = requires_fork

OUT = Path("out")
SMALL_FORMAT = card_format("35x45", dpi=100, ignore=IGNORED_CHECKS)
SEED = 0


def run_office(**options):
    return run_with_roster(format=SMALL_FORMAT, sheet="4x6in", n_jobs=1, **options)


def take_snapshot():
    """Return every file and directory, hidden ones too, and the database's rows, as its bytes depend on its history."""
    with open_store(OUT) as store:
        state = store.state
        outputs = {name: (output.kind, output.record_id, output.content_key) for name, output in state.outputs.items()}
        with store._database.connect() as connection:
            digests = sorted(connection.execute("SELECT digest FROM images"))
    files = read_tree(OUT)
    del files[STORE_NAME]
    if "cards.pdf" in files:  # it has a date and a random id, and its content key is in `outputs`
        files["cards.pdf"] = files["cards.pdf"][-6:]
    return files, state.info, state.records, state.staged_records, outputs, digests


def compute_expected_snapshot(command):
    """Return the snapshot after an uninterrupted `command`, and restore the directory."""
    is_existing = OUT.exists()
    if is_existing:
        shutil.copytree(OUT, "backup")
    command()
    snapshot = take_snapshot()
    shutil.rmtree(OUT)
    if is_existing:
        Path("backup").rename(OUT)
    return snapshot


def run_unrelated_command(generator):
    """Run one of the commands, chosen at random, in a way that itself changes nothing."""

    def erase_nobody():
        with pytest.raises(fw.NotEnrolledError):
            erase("out", "nobody")

    generator.choice([erase_nobody, lambda: ReviewSession("out")])()


def get_stored_status(name):
    with open_store(OUT) as store:
        (record,) = (record for record in store.state.records.values() if record.upload.relative_path == name)
    return record.decision and record.decision.status


@pytest.fixture(autouse=True)
def make_operations_deterministic(monkeypatch):
    monkeypatch.setattr("facewarp.cards.batch.output._WRITER_COUNT", 1)
    monkeypatch.setattr("facewarp.cards.batch.run._COMMIT_INTERVAL_SECONDS", -1)


@pytest.mark.parametrize("roster_path", ["roster.csv", None])
def test_first_run_converges_after_kill(roster, workspace, roster_path):
    Path("up/team").mkdir()
    Path("up/stray.jpg").rename("up/team/stray.jpg")
    Path("up/009.jpg").unlink()

    def command():
        run_office(roster=roster_path)

    expected = compute_expected_snapshot(command)
    for kill_point in kill_at_each_operation(command, workspace):
        assert not roster_path or not OUT.exists() or set(list_cards()) <= {"007.jpg", "sheets/007 4x6in.pdf"}
        command()
        assert take_snapshot() == expected, kill_point


def test_later_run_converges_after_kill(roster, workspace, photo):
    """It refuses a retouched card by a typed status, replaces a card, adds one, and writes a combined sheet."""
    write_upload("up/010.jpg", photo, 80)
    edit_row(run_office().table, ADA_UPLOAD, status="reject")
    Path("out/007.jpg").write_bytes(b"retouched")
    write_upload("up/010.jpg", photo[:, ::-1], 80)
    write_upload("up/009.jpg", photo, 70)
    generator = random.Random(SEED)

    def command():
        run_office(combined_sheet="a4")

    expected = compute_expected_snapshot(command)
    assert expected[0]["withdrawn/007.jpg"] == b"retouched"
    refusal_count = 0
    for kill_point in kill_at_each_operation(command, workspace):
        if get_stored_status(ADA_UPLOAD) == "reject" and generator.random() < 0.5:
            refusal_count += 1
            run_unrelated_command(generator)
            assert not {"007.jpg", "sheets/007 4x6in.pdf"} & set(list_cards()), kill_point
        command()
        assert take_snapshot() == expected, kill_point
    assert refusal_count > 10


@pytest.mark.parametrize(("name", "status"), [(ADA_UPLOAD, "reject"), ("008.jpg", "ok")])
def test_review_converges_after_kill(roster, workspace, name, status):
    run_office(combined_sheet="a4")
    generator = random.Random(SEED)

    def command():
        if get_stored_status(name) == status:
            ReviewSession("out").flush()
        else:
            decide_upload(name, status)

    expected = compute_expected_snapshot(command)
    stored_statuses = set()
    for kill_point in kill_at_each_operation(command, workspace):
        stored_statuses.add(stored_status := get_stored_status(name))
        run_unrelated_command(generator)
        if stored_status == "reject":
            assert list_cards() == [], kill_point
        command()
        assert take_snapshot() == expected, kill_point
    assert stored_statuses == {None, status}


def test_erase_converges_after_kill(roster, workspace, photo):
    write_upload("up/007/copy.jpg", blur_image(photo[:, ::-1]))
    edit_row(run_office().table, "008.jpg", status="ok")
    run_office(combined_sheet="a4")
    register_plots(OUT, {Path("up", ADA_UPLOAD): Path("out/plots/WhatsApp.png")})
    atomic.write_file("out/plots/WhatsApp.png", b"plot", checksum=True)
    images = read_stored_images(ADA_UPLOAD) + read_stored_images("007/copy.jpg")
    traces = [b"Quill", b"ada@", b"WhatsApp", b"007.jpg", b'"007"', b"007/", b",007,"]
    traces += [chunk for image in images for chunk in sample_chunks(image)]
    generator = random.Random(SEED)

    def command():
        erase("out", "007")

    expected = compute_expected_snapshot(command)
    completions = set()
    for kill_point in kill_at_each_operation(command, workspace):
        with open_store(OUT) as store:
            is_started = "007" not in store.state.index_roster()
            is_pending = store.state.info.pending_erasure is not None
        if is_started and (not is_pending or generator.random() < 0.5):
            completions.add("other command")
            run_unrelated_command(generator)
        else:
            completions.add("rerun" if is_started else "restart")
            command()
        assert find_bytes(OUT, traces) == [], kill_point
        assert take_snapshot() == expected, kill_point
    assert completions == {"restart", "rerun", "other command"}
    assert [row["id"] for row in read_rows("out/report.csv")] == ["009", "", "008"]


def test_migration_converges_after_kill(workspace):
    shutil.unpack_archive(Path(__file__).parents[1] / "fixtures/cards-0.1.0.zip")

    def command():
        ReviewSession("out").flush()

    expected = compute_expected_snapshot(command)
    for kill_point in kill_at_each_operation(command, workspace):
        command()
        assert take_snapshot() == expected, kill_point
