"""Rendering one upload's card, which may happen in another process."""

import copy
import json
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..._core import __version__
from ..._typing import ImageArray
from ...errors import FileError, InputError, MissingFileError, NoFaceError, translate_os_errors
from ...imaging.geometry import rot90_shape
from ...imaging.resample import downsample
from ...io.atomic import compute_digest
from ...io.images import encode_image, read_image
from ...localization import AppearanceModel, Face, load_matte_model
from ..card import Card, make_card
from ..faults import Fault, Reason
from ..framing import Framing
from ..sheets import compute_sheet_layout
from .state import Adjustments, EyePositions, RenderOptions, RenderResult
from .store import StateStore, encode_json

_PREVIEW_SIZE_WH = (200, 160)


class FileVersion(NamedTuple):
    """The digest of a file, with the modification time in seconds and the size in bytes that it had then."""

    digest: str
    modified_time: float
    size: int


class Job(NamedTuple):
    """An upload, with the user's corrections."""

    path: Path
    version: FileVersion
    eyes: EyePositions | None
    framing: Framing | None


class JobResult(NamedTuple):
    """A `RenderResult` without image digests, and its images as JPEG files."""

    render: RenderResult
    failure: Reason | None = None
    photo_preview: bytes | None = None
    card_preview: bytes | None = None
    card: bytes | None = None

    def store_images(self, store: StateStore) -> RenderResult:
        """Add the images to `store`, and return the `RenderResult` that refers to them."""
        return copy.replace(
            self.render,
            photo_preview_digest=store.add_image(self.photo_preview),
            card_preview_digest=store.add_image(self.card_preview),
            card_digest=store.add_image(self.card),
        )


class CardRenderer:
    """Renders cards with fixed options.

    Parameters
    ----------
    options : RenderOptions
        The attribute `options` has an absolute path as its `matte_model`.

    Raises
    ------
    InputError
        If an option is invalid. A blank card is rendered first, so that this is one error and not one for each upload.
    """

    def __init__(self, options: RenderOptions) -> None:
        self._matte_model = load_matte_model(options.matte_model)
        self.options = copy.replace(options, matte_model=self._matte_model.name if self._matte_model else None)
        self._format = options.format.to_format()
        appearance_path = options.appearance_path
        self._appearance = None if appearance_path is None else AppearanceModel.load(appearance_path)
        blank_card = self.render_card(np.full((8, 8), 255, np.uint8), Face.from_eyes((2, 4), (5, 4)), None)
        blank_card.encode(".jpg", options.max_kb)
        if options.sheet:
            compute_sheet_layout(self._format, options.sheet.paper)
        if options.combined_sheet_paper:
            compute_sheet_layout(self._format, options.combined_sheet_paper, has_labels=True)
        models = os.environ.get("FACEWARP_MODELS"), appearance_path and compute_digest(appearance_path)
        matte_key = f"{self._matte_model.network.digest} {self._matte_model.name}" if self._matte_model else None
        card_options = copy.replace(options, sheet=None, combined_sheet_paper=None, matte_model=matte_key)
        # Options that are read from the state database have floats where the caller may have passed integers.
        self._key = ascii([__version__, models, json.loads(encode_json(card_options), parse_int=float)])

    def create_job(self, path: Path, version: FileVersion, adjustments: Adjustments) -> Job:
        """Return the job for the upload at the absolute `path`."""
        return Job(path, version, adjustments.eyes, adjustments.get_framing(self.options))

    def compute_settings_digest(self, job: Job) -> str:
        """Return a digest of everything but the upload that the result of `job` depends on."""
        corrections = [values and list(map(float, values)) for values in (job.eyes, job.framing)]
        return compute_digest(f"{self._key} {corrections}".encode())

    def render_card(self, image: ImageArray, face: Face | None, framing: Framing | None) -> Card:
        """Call `make_card` with the options."""
        return make_card(
            image,
            self._format,
            face=face,
            framing=framing,
            fill=self.options.fill,
            background=self.options.background,
            matte_model=self._matte_model,
            pipeline=self.options.pipeline,
            appearance=self._appearance,
        )


def read_file_version(path: Path) -> FileVersion:
    """Hash the file at `path`. Raises `FileError` if it cannot be read."""
    with translate_os_errors(path):
        status = path.stat()
    return FileVersion(compute_digest(path), status.st_mtime, status.st_size)


def describe_read_failure(path: Path, error: Exception) -> Reason:
    """Return the reason for an upload that cannot be read. An error of the file system is not the sender's fault."""
    fault = Fault.UNREADABLE if isinstance(error, InputError | MissingFileError) else Fault.NO_CARD
    return Reason(fault, str(error).removeprefix(f"{path}: "), "reject")


def run_job(renderer: CardRenderer, job: Job) -> JobResult:
    """Render the card of `job`.

    A problem with the upload is returned as the result's `failure`. Any other error, such as a lack of memory or a
    missing model, is raised and ends the run.
    """
    render = RenderResult(renderer.compute_settings_digest(job), card_size=renderer.options.card_size)
    try:
        image = read_image(job.path)
        with translate_os_errors(job.path):
            status = job.path.stat()
        if (status.st_mtime, status.st_size) != (job.version.modified_time, job.version.size):
            raise FileError("the file changed during the run; run again")
    except (InputError, FileError) as error:
        return JobResult(render, describe_read_failure(job.path, error))
    try:
        card = renderer.render_card(image, job.eyes and job.eyes.to_face(), job.framing)
        jpeg = card.encode(".jpg", renderer.options.max_kb)
    except InputError as error:
        render = copy.replace(render, image_size_wh=(image.shape[1], image.shape[0]))
        if isinstance(error, NoFaceError):
            render = copy.replace(render, reasons=(Reason(Fault.NO_FACE, "", "reject"),))
            return JobResult(render, None, encode_preview(image))
        return JobResult(render, Reason(Fault.NO_CARD, str(error), "reject"), encode_preview(image))
    render = copy.replace(
        render,
        reasons=card.reasons,
        image_size_wh=card.upright_size_wh,
        eyes=EyePositions.from_face(card.face),
        mouth=card.face.mouth,
        framing=card.framing,
        head_mm=card.head_mm,
        measurements=dict(vars(card.quality)),
    )
    return JobResult(render, None, encode_preview(image, card.face.rotation // 90), encode_preview(card.pixels), jpeg)


def encode_preview(
    image: ImageArray, quarter_turns: int = 0, max_size_wh: tuple[int, int] = _PREVIEW_SIZE_WH, quality: int = 70
) -> bytes:
    """Return a JPEG file of `image`, rotated counterclockwise and scaled to fit in `max_size_wh`."""
    height, width = rot90_shape(image.shape, quarter_turns)
    scale = min(max_size_wh[0] / width, max_size_wh[1] / height)
    size_wh = max(1, round(scale * image.shape[1])), max(1, round(scale * image.shape[0]))
    preview = downsample(image, size_wh, max_samples=2)  # enough for a thumbnail, and a quarter of the work
    return encode_image(np.rot90(preview, quarter_turns), "JPEG", quality=quality)
