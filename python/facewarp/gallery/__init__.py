"""Persistent galleries: enrollment, open-set identification, verification and transfer."""

from .audit import Audit, Finding
from .enrollment import Enrolment, Entry
from .gallery import Gallery
from .grouping import Cluster, ClusterMember, cluster_faces, group_unknown
from .identification import compare
from .import_ import Imported
from .ranking import WarpCandidate, WarpRanking
from .restore import restore_gallery
from .results import Candidate, Match, Status
from .store import Photo
from .templates import extract_template, match_templates
from .video import Track, VideoTracks

__all__ = [
    "Audit",
    "Candidate",
    "Cluster",
    "ClusterMember",
    "Enrolment",
    "Entry",
    "Finding",
    "Gallery",
    "Imported",
    "Match",
    "Photo",
    "Status",
    "Track",
    "VideoTracks",
    "WarpCandidate",
    "WarpRanking",
    "cluster_faces",
    "compare",
    "extract_template",
    "group_unknown",
    "match_templates",
    "restore_gallery",
]
