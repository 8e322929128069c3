"""Checked ID cards: from one photo to a card, and from uploads and a roster to a directory that is ready to print."""

from ..datasets.eye_annotations import EyeCorrections, read_corrections
from .batch.erase import Erasure, erase
from .batch.outcome import Outcome
from .batch.run import RunReport, make_cards
from .card import Card, make_card
from .faults import CHECKS, Fault, Reason
from .formats import Format, card_format
from .framing import Framing

__all__ = [
    "CHECKS",
    "Card",
    "Erasure",
    "EyeCorrections",
    "Fault",
    "Format",
    "Framing",
    "Outcome",
    "Reason",
    "RunReport",
    "card_format",
    "erase",
    "make_card",
    "make_cards",
    "read_corrections",
]
