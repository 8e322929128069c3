"""The web page on which a reviewer approves, refuses, adjusts and assigns the cards of a directory."""

from .server import ReviewServer
from .session import ReviewSession

__all__ = ["ReviewServer", "ReviewSession"]
