import os
import stat

import pytest

import facewarp as fw
from facewarp.io import atomic

posix = pytest.mark.skipif(os.name != "posix", reason="needs symbolic links and file modes")


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.fixture
def default_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def test_write_file_keeps_old_file_when_interrupted(tmp_path):
    def generate_chunks():
        yield b"half"
        raise KeyboardInterrupt

    path = tmp_path / "new" / "file"
    atomic.write_file(path, b"old")
    with pytest.raises(KeyboardInterrupt):
        atomic.write_file(path, generate_chunks(), overwrite=True)
    assert read_files(path.parent) == {"file": b"old"}
    with pytest.raises(fw.FileError):
        atomic.write_file(path / "below", b"")
    with pytest.raises(fw.InputError, match="directory"):
        atomic.write_file(tmp_path, b"", overwrite=True)


def test_write_file_replaces_only_with_overwrite(tmp_path):
    path = tmp_path / "file"
    path.touch()
    atomic.write_file(path, b"mine")
    atomic.write_file(path, b"mine")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        atomic.write_file(path, b"mind")
    with pytest.raises(fw.ExistingFileError):
        atomic.validate_output_path(path)
    assert read_files(tmp_path) == {"file": b"mine"}
    atomic.write_file(path, b"new", overwrite=True)
    assert read_files(tmp_path) == {"file": b"new"}


def test_write_file_replaces_unchanged_checksummed_file(tmp_path):
    path = tmp_path / "page.html"
    atomic.write_file(path, [b"<p>first", bytes(3 << 20)], checksum=True)
    atomic.write_file(path, b"<p>second", checksum=True)
    path.write_bytes(path.read_bytes().replace(b"second", b"edited"))
    with pytest.raises(fw.ExistingFileError):
        atomic.write_file(path, b"<p>third", checksum=True)
    assert path.read_bytes().startswith(b"<p>edited")


def test_write_batch_is_all_or_nothing(tmp_path):
    def run_batch(should_fail):
        with atomic.WriteBatch() as batch:
            batch.write(tmp_path / "a", b"new", overwrite=True)
            batch.remove(tmp_path / "b")
            batch.write(tmp_path / "c", b"new")
            if should_fail:
                raise fw.InputError("failed")

    for name in "ab":
        (tmp_path / name).write_bytes(b"old")
    with pytest.raises(fw.InputError):
        run_batch(should_fail=True)
    assert read_files(tmp_path) == {"a": b"old", "b": b"old"}
    run_batch(should_fail=False)
    assert read_files(tmp_path) == {"a": b"new", "c": b"new"}


def test_write_batch_keeps_file_created_meanwhile(tmp_path):
    with pytest.raises(fw.ExistingFileError), atomic.WriteBatch() as batch:
        batch.write(tmp_path / "a", b"ours")
        batch.write(tmp_path / "b", b"ours")
        (tmp_path / "b").write_bytes(b"mine")
    assert read_files(tmp_path) == {"b": b"mine"}


@posix
def test_write_file_syncs_file_then_directories(tmp_path, monkeypatch):
    path, synced = tmp_path / "new" / "file", {}
    monkeypatch.setattr(os, "fsync", lambda file: synced.update({os.fstat(file).st_ino: path.exists()}))
    atomic.write_file(path, b"data")
    assert synced == {path.stat().st_ino: False, path.parent.stat().st_ino: True, tmp_path.stat().st_ino: True}


@posix
@pytest.mark.parametrize(
    ("directory", "source", "old", "expected"),
    [
        (0o755, 0o644, None, 0o644),
        (0o755, 0o600, None, 0o600),
        (0o755, 0o440, None, 0o640),
        (0o700, 0o644, None, 0o600),
        (0o755, 0o600, 0o644, 0o600),
        (0o755, 0o644, 0o600, 0o600),
        (0o755, 0o644, 0o664, 0o664),
    ],
)
def test_write_file_limits_mode_to_sources(tmp_path, default_umask, directory, source, old, expected):
    photo, path = tmp_path / "in" / "a.jpg", tmp_path / "plot.png"
    photo.parent.mkdir(directory)
    photo.touch(source)
    if old:
        path.touch()
        path.chmod(old)
    atomic.write_file(path, b"a face", sources=[tmp_path / "gone.jpg", photo])
    assert stat.S_IMODE(path.stat().st_mode) == expected


@posix
def test_compute_permitted_mode_excludes_other_group(tmp_path, default_umask, monkeypatch):
    (tmp_path / "a.jpg").touch(0o640)
    monkeypatch.setattr(atomic.sys, "platform", "linux")
    monkeypatch.setattr(os, "getegid", lambda: (tmp_path / "a.jpg").stat().st_gid + 1)
    assert atomic.compute_permitted_mode(tmp_path / "plot.png", [tmp_path / "a.jpg"]) == 0o600


@posix
def test_validate_outputs_detects_aliased_input(tmp_path):
    for name in "in/a.jpg", "out/a.jpg":
        atomic.write_file(tmp_path / name, b"")
    (tmp_path / "link").symlink_to(tmp_path / "in")
    inputs = [tmp_path / "gone.jpg", tmp_path / "in/a.jpg"]
    atomic.validate_outputs_are_not_inputs(inputs, [tmp_path / "out/a.jpg", tmp_path / "out/b.jpg"])
    for output in "link/a.jpg", "out/../in/a.jpg", "not-yet/../in/a.jpg":
        with pytest.raises(fw.InputError, match="overwrite the input"):
            atomic.validate_outputs_are_not_inputs(inputs, [tmp_path / output])


def test_validate_outputs_handles_zero_inode_numbers(tmp_path, monkeypatch):
    photo, plot = tmp_path / "photo.png", tmp_path / "plot.png"
    photo.touch()
    plot.touch()
    monkeypatch.setattr(type(photo), "stat", lambda path, **_: os.stat_result((stat.S_IFREG, *[0] * 9)))
    atomic.validate_outputs_are_not_inputs([photo], [plot])
    with pytest.raises(fw.InputError, match="overwrite the input"):
        atomic.validate_outputs_are_not_inputs([photo], [tmp_path / "other" / ".." / "photo.png"])
