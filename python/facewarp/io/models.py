"""Model files: .npz archives, read without pickle and within a size limit, and ONNX networks."""

import contextlib
import functools
import hashlib
import io
import os
import zipfile
from collections.abc import Callable, Mapping
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._validation import validate_path
from ..errors import LimitError, translate_library_errors, translate_os_errors
from . import atomic
from .discovery import PathLike

MAX_MODEL_BYTES = 512 * 2**20

_FATAL_LOG_SEVERITY = 4  # ONNX Runtime's errors are also exceptions, so it need not print them


def load_bundled_model[Model](name: str, parse: Callable[[bytes, str], Model]) -> Model:
    """Return the cached ``parse(content, path)`` of the model file `name`.

    A file of that name in the directory ``$FACEWARP_MODELS`` replaces the bundled one.
    """
    return _load_cached_model(os.environ.get("FACEWARP_MODELS"), name, parse)


def load_bundled_arrays(name: str) -> dict[str, NDArray[Any]]:
    """Return the cached arrays of the bundled `name`.npz."""
    return load_bundled_model(f"{name}.npz", read_arrays)


def load_bundled_network(name: str) -> Network:
    """Return the cached network of the bundled `name`.onnx."""
    return load_bundled_model(f"{name}.onnx", Network)


def read_arrays(source: bytes | PathLike, name: str = "the model") -> dict[str, NDArray[Any]]:
    """Read every array of an .npz file, given by its path, or by its bytes and a `name` for error messages.

    Raises
    ------
    InputError
        If the file is damaged or contains a pickle.
    LimitError
        If it unpacks to more than `MAX_MODEL_BYTES`.
    FileError
        If it can't be opened.
    """
    if not isinstance(source, bytes):
        name = str(validate_path("the model", source))
    with (
        translate_os_errors(name),
        io.BytesIO(source) if isinstance(source, bytes) else Path(source).open("rb") as file,
        translate_library_errors(f"{name}: not a model file, or a damaged one"),
    ):
        if sum(member.file_size for member in zipfile.ZipFile(file).infolist()) > MAX_MODEL_BYTES:
            raise LimitError(f"{name}: a model may unpack to at most {MAX_MODEL_BYTES >> 20} MB")
        file.seek(0)
        with np.load(file, allow_pickle=False) as archive:
            return {key: np.asarray(value) for key, value in archive.items()}


def write_arrays(path: PathLike, arrays: Mapping[str, Any], *, overwrite: bool = False) -> None:
    """Save `arrays` as an .npz file at exactly `path`.

    Raises
    ------
    ExistingFileError
        If `overwrite` is false, and the file exists and is not an archive with the same array names.
    """
    path = validate_path("path", path)
    buffer = io.BytesIO()
    np.savez_compressed(buffer, **arrays)
    atomic.write_file(path, buffer.getvalue(), overwrite=overwrite or _read_array_names(path) == set(arrays))


class Network:
    """An ONNX model that runs on its caller's thread.

    Batches process several photos at once instead. A thread pool of its own would also be dead in a forked child.

    Parameters
    ----------
    model : bytes
        The file's content.
    path : path
        Where it was read from. External data is read from the same directory.

    Attributes
    ----------
    input_shape : tuple of int or None
        The shape of the first input, with None for a dynamic axis.

    Raises
    ------
    InputError
        If ONNX Runtime can't load the model.
    """

    def __init__(self, model: bytes, path: PathLike) -> None:
        import onnxruntime

        self._model, self._path = model, Path(path).absolute()
        onnxruntime.disable_telemetry_events()  # for callers that imported onnxruntime before facewarp
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.log_severity_level = _FATAL_LOG_SEVERITY
        options.enable_cpu_mem_arena = False  # or the buffers for the largest photo would never be freed
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", os.fsencode(self._path.parent)
        )
        with translate_library_errors(f"{path}: not an ONNX model that can be run"):
            self._session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
            model_input = self._session.get_inputs()[0]
        self.input_shape = tuple(side if isinstance(side, int) else None for side in model_input.shape)
        self._input_name = model_input.name
        self._input_dtype = np.uint8 if model_input.type == "tensor(uint8)" else np.float32

    def __reduce__(self) -> tuple[Any, ...]:
        return Network, (self._model, self._path)

    @functools.cached_property
    def digest(self) -> str:
        """The first 16 hexadecimal digits of the model file's SHA-256."""
        return hashlib.sha256(self._model).hexdigest()[:16]

    def __call__(self, batch: NDArray[Any]) -> NDArray[np.float32]:
        """Return the first output of `run`."""
        return self.run(batch)[0]

    def run(self, batch: NDArray[Any]) -> list[NDArray[np.float32]]:
        """Return every output for `batch`, of shape (N, C, H, W), cast to float32, or to uint8 if the model takes that.

        Raises
        ------
        InputError
            If the model doesn't accept that shape.
        """
        with translate_library_errors(f"{self._path}: the model can't be run on shape {batch.shape}"):
            return self._session.run(None, {self._input_name: np.ascontiguousarray(batch, self._input_dtype)})


@functools.cache
def _load_cached_model(directory: str | None, name: str, parse: Callable[[bytes, str], Any]) -> Any:
    """`parse` gets the content, as some libraries can't open a path that isn't ASCII."""
    file = resources.files("facewarp") / "models" / name
    if directory:
        with translate_os_errors(directory):
            if name in {path.name for path in Path(directory).iterdir()}:
                file = Path(directory, name)
    with translate_os_errors(str(file)):
        content = file.read_bytes()
    return parse(content, str(file))


def _read_array_names(path: Path) -> set[str] | None:
    if path.is_file():
        with contextlib.suppress(zipfile.BadZipFile, OSError), zipfile.ZipFile(path) as archive:
            return {name.removesuffix(".npy") for name in archive.namelist()}
    return None
