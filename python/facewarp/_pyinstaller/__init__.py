"""PyInstaller finds the hook in this directory through the `pyinstaller40` entry point."""

from pathlib import Path


def get_hook_directories() -> list[str]:
    """Return the directories that contain facewarp's PyInstaller hooks."""
    return [str(Path(__file__).parent)]
