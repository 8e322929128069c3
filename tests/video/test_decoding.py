"""Reading video files: timing, orientation, color, damage, and references to other files."""

import select
import socket
from fractions import Fraction

import av
import numpy as np
import pytest
from video.helpers import write_video

import facewarp as fw
from facewarp.io.frames import Frame, sample_frames
from facewarp.io.video import VideoReader, encode_video

# Six gray blocks, which no rotation or reflection leaves unchanged.
BLOCKS = np.kron([[20, 60, 100], [140, 180, 220]], np.ones((32, 32)))[..., None].repeat(3, 2).astype(np.uint8)
NOISE = list(np.random.default_rng(0).integers(0, 255, (40, 64, 96, 3), np.uint8))


def read_video(path):
    with VideoReader(path, 2) as reader:
        return list(reader), reader.error


def assert_images_close(actual, expected):
    assert actual.shape == expected.shape
    assert np.abs(actual.astype(int) - expected).mean() < 4


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        *((f"a.{suffix}", "libx264") for suffix in ("mp4", "mov", "mkv", "ts", "flv", "avi", "h264")),
        ("a.webm", "libvpx"),
        ("a.mpg", "mpeg2video"),
        ("a.wmv", "wmv2"),
        ("pipe:é %d.mp4", "libx264"),
    ],
)
def test_reader_gives_same_frames_in_every_format(tmp_path, name, codec):
    frames, error = read_video(write_video(tmp_path / name, [BLOCKS] * 25, rate=25, codec=codec))
    assert error is None
    assert [frame.start_seconds for frame in frames] == pytest.approx(np.arange(25) / 25, abs=2e-3)
    assert_images_close(frames[-1].load_image(), BLOCKS)


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("is_mirrored", [False, True])
def test_reader_applies_display_matrix(tmp_path, degrees, is_mirrored):
    path = write_video(tmp_path / "a.mp4", [BLOCKS], configure=lambda s: s.set_display_rotation(degrees, is_mirrored))
    expected = np.rot90(BLOCKS, degrees // 90)
    assert_images_close(read_video(path)[0][0].load_image(), expected[:, ::-1] if is_mirrored else expected)


def test_reader_makes_pixels_square(tmp_path):
    def configure(stream):
        stream.cctx.sample_aspect_ratio = Fraction(2)

    path = write_video(tmp_path / "a.mp4", [BLOCKS[:, ::2].copy()], configure=configure)
    assert_images_close(read_video(path)[0][0].load_image(), BLOCKS)


def test_reader_tone_maps_hdr(tmp_path):
    def configure(stream):
        stream.cctx.pix_fmt, stream.cctx.color_primaries, stream.cctx.color_trc = "yuv420p10le", 9, 16

    reference_white = np.full_like(BLOCKS, round(0.58 * 255))  # 203 cd/m² in PQ, by ITU-R BT.2408
    path = write_video(tmp_path / "a.mp4", [reference_white], configure=configure)
    assert_images_close(read_video(path)[0][0].load_image(), np.full_like(BLOCKS, 255))


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_reader_follows_variable_frame_rate(tmp_path, suffix):
    times = [0, 0.02, 0.04, 3, 3.5, 3.52]
    frames, error = read_video(write_video(tmp_path / f"a.{suffix}", NOISE[:6], times))
    assert error is None
    assert [frame.start_seconds for frame in frames] == pytest.approx(times)
    assert [frame.end_seconds for frame in frames[:-1]] == pytest.approx(times[1:])
    assert [frame.start_seconds for frame in sample_frames(frames, 4)][:4] == pytest.approx([0, 0.04, 3, 3.5])


def test_reader_continues_clock_of_concatenated_streams(tmp_path):
    path = write_video(tmp_path / "a.ts", NOISE[:8])
    path.write_bytes(2 * path.read_bytes())
    assert [frame.start_seconds for frame in read_video(path)[0]] == pytest.approx(np.arange(16) / 8)


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_reader_accepts_longer_audio(tmp_path, suffix):
    frames, error = read_video(write_video(tmp_path / f"a.{suffix}", NOISE[:8], audio_seconds=4))
    assert (len(frames), error) == (8, None)


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi", "flv"])
def test_reader_reports_truncation(tmp_path, suffix):
    path = write_video(tmp_path / f"a.{suffix}", NOISE, options={"movflags": "faststart"} if suffix == "mp4" else None)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    frames, error = read_video(path)
    assert 15 <= len(frames) <= 21
    assert "damaged or truncated near" in str(error)


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
def test_reader_continues_after_damage(tmp_path, suffix):
    path = write_video(tmp_path / f"a.{suffix}", NOISE)
    data = bytearray(path.read_bytes())
    data[len(data) // 3 : len(data) // 2] = bytes(len(data) // 2 - len(data) // 3)
    path.write_bytes(data)
    frames, error = read_video(path)
    assert isinstance(error, fw.VideoError)
    assert frames[-1].end_seconds == pytest.approx(5)
    assert max(frame.end_seconds - frame.start_seconds for frame in frames) == pytest.approx(1 / 8)


@pytest.mark.parametrize("content", [b"", b"text", b"\0\0\0\x18ftypmp42" + bytes(100)])
def test_reader_refuses_other_file(tmp_path, content):
    (tmp_path / "a.mp4").write_bytes(content)
    with pytest.raises(fw.VideoError, match=r"a\.mp4: "):
        read_video(tmp_path / "a.mp4")


@pytest.mark.parametrize("table", [b"stts", b"stsc", b"stss"])
def test_reader_reports_impossible_table_length_as_damage(tmp_path, table):
    path = write_video(tmp_path / "a.mp4", NOISE[:9])
    data = bytearray(path.read_bytes())
    data[data.rindex(table) + 8] = 0x7F  # the high byte of its entry count
    path.write_bytes(data)
    with pytest.raises(fw.VideoError):
        read_video(path)


@pytest.mark.parametrize("name", ["list.mp4", "list.m3u8"])
@pytest.mark.parametrize(
    "playlist",
    ["ffconcat version 1.0\nfile {}\n", "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n"],
)
def test_reader_follows_no_playlist(tmp_path, monkeypatch, name, playlist):
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / "part.ts", NOISE[:8])
    path = tmp_path / name
    path.write_text(playlist.format("part.ts"))
    if name == "list.m3u8":  # The control: FFmpeg's defaults do follow it.
        with av.open(name) as container:
            assert next(container.decode(video=0))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for target in "part.ts", f"http://127.0.0.1:{listener.getsockname()[1]}/part.ts":
            path.write_text(playlist.format(target))
            with pytest.raises(fw.VideoError, match="not followed"):
                read_video(path)
        assert select.select([listener], [], [], 0)[0] == []


def test_encoder_keeps_timestamps_and_colors(tmp_path):
    image = np.full((33, 47, 3), (200, 30, 90), np.uint8)
    times = [0, 0.02, 2, 2.5]
    frames = [Frame(start, end, lambda: image) for start, end in zip(times, [*times[1:], 4], strict=True)]
    encode_video(frames, tmp_path / "a.mp4")
    actual, error = read_video(tmp_path / "a.mp4")
    assert error is None
    assert [frame[:2] for frame in actual] == [pytest.approx(frame[:2]) for frame in frames]
    assert_images_close(actual[0].load_image(), np.full((34, 48, 3), (200, 30, 90)))
