"""Encoding test videos with PyAV directly, so that they do not depend on facewarp's encoder."""

from fractions import Fraction

import av


def write_video(path, images, times=None, *, rate=8, codec="libx264", configure=None, options=None, audio_seconds=0):
    """Write RGB `images` at `rate`, or at `times` in seconds. `configure` receives the video stream."""
    with av.open(path, "w", options=options) as container:
        stream = container.add_stream(codec, rate, {"preset": "ultrafast", "g": "8"} if codec == "libx264" else {})
        stream.cctx.height, stream.cctx.width = images[0].shape[:2]
        stream.cctx.thread_count = 1
        if times:
            stream.cctx.time_base = Fraction(1, 1000)
        if configure:
            configure(stream)
        if audio_seconds:
            audio = container.add_stream("aac", 8000, layout="mono")
            silence = av.AudioFrame("s16", "mono", 8000 * audio_seconds)
            silence.planes[0].update(bytes(silence.planes[0].buffer_size))
            silence.sample_rate, silence.pts = 8000, 0
            container.mux([*audio.encode(silence), *audio.encode()])
        for index, image in enumerate(images):
            frame = av.VideoFrame.from_ndarray(image, "rgb24")
            frame.pts = round(1000 * times[index]) if times else index
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path
