"""The HTTP API of `facewarp serve`."""

from .admission import Limits, validate_token
from .app import create_app

__all__ = ["Limits", "create_app", "validate_token"]
