"""Find faces and their eyes, and make the token image."""

from ..imaging.color import Fill
from .alignment import Aligned, align, token_layout
from .api import Pipeline, crop, locate, locate_all, locate_baseline, normalize
from .attributes import CloseUp
from .external_matte import load_matte_model
from .face import Face, upright
from .measurements import close_up
from .paper.appearance import AppearanceModel, Markup
from .quality_metrics import SECOND_FACE_SIZE_RATIO, Quality, quality
from .segmentation import Outline, outline

__all__ = [
    "SECOND_FACE_SIZE_RATIO",
    "Aligned",
    "AppearanceModel",
    "CloseUp",
    "Face",
    "Fill",
    "Markup",
    "Outline",
    "Pipeline",
    "Quality",
    "align",
    "close_up",
    "crop",
    "load_matte_model",
    "locate",
    "locate_all",
    "locate_baseline",
    "normalize",
    "outline",
    "quality",
    "token_layout",
    "upright",
]
