"""Photo libraries: scanning, stable clusters, naming, reports and XMP sidecars."""

from .library import Library, LibraryCluster, LibraryFace
from .scan import ScanReport
from .sidecars import SidecarReport

__all__ = ["Library", "LibraryCluster", "LibraryFace", "ScanReport", "SidecarReport"]
