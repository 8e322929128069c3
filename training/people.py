"""Whom a model may learn from. Every second person of London is held out, so that they can be scored unseen."""

from pathlib import Path


def list_london_people(data: Path) -> list[str]:
    return sorted(path.name.split("_")[0] for path in (data / "london").glob("*_03.jpg"))


def list_training_people(data: Path) -> list[str]:
    return list_london_people(data)[::2]


def list_held_out_people(data: Path) -> list[str]:
    return list_london_people(data)[1::2]


def list_studio_photos(data: Path) -> list[Path]:
    """All of Canada, and every photo of London's training people."""
    london = [photo for person in list_training_people(data) for photo in sorted(data.glob(f"london/{person}_*.jpg"))]
    return sorted(data.glob("canada/*.jpg")) + london


def list_fairface_photos(directory: Path) -> list[Path]:
    """FairFace's training faces, in the order of their numbers."""
    return sorted(directory.glob("*.jpg"), key=lambda path: int(path.stem))
