"""Recognise a person from one photo, on a CPU, and see why."""

import os

import lazy_loader

# ONNX Runtime reads this variable at import. Without it, it stores a device id and uploads usage events.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# The public names are listed in `__init__.pyi`, and each is imported on first use, so that start-up stays quick.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
