"""What PyInstaller's static analysis misses: lazily imported modules, and the files that they read."""

from PyInstaller.utils.hooks import collect_data_files, collect_submodules, copy_metadata

hiddenimports = [
    *collect_submodules("facewarp", filter=lambda name: not name.startswith("facewarp._pyinstaller")),
    *(f"imagecodecs.{name}" for name in ("_shared", "_shared_cython", "_avif", "_jpegxl")),
    *(f"matplotlib.backends.backend_{name}" for name in ("agg", "pdf", "svg")),
]
datas = [
    *collect_data_files("facewarp"),  # the models, the templates and `__init__.pyi`, which lazy_loader parses
    *collect_data_files("cv2", includes=["data/haarcascade_frontalface_*.xml"]),
    *collect_data_files("odfdo"),
    *copy_metadata("odfdo"),  # it reads its own version at import
]
