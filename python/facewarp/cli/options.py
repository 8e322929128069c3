"""Options that several commands share, as annotations: `as_json: options.Json = False, jobs: options.Jobs = None`."""

from pathlib import Path
from typing import Annotated

import typer

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Jobs = Annotated[
    int | None,
    typer.Option("--jobs", "-j", metavar="N", help="Threads to use; -2 is all cores but one. [default: all cores]"),
]
Scheduler = Annotated[
    str | None,
    typer.Option(
        "--scheduler", metavar="ADDRESS", help="Run on this Dask cluster, whose workers must see the same files."
    ),
]
Embedder = Annotated[
    str | None, typer.Option("--embedder", metavar="NAME", help="An external embedding model, such as model.onnx.")
]
Photos = Annotated[list[Path], typer.Argument(metavar="PHOTOS...", help="Files, and directories to search.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace files that facewarp did not write.")]
Encoding = Annotated[
    str | None,
    typer.Option("--encoding", metavar="NAME", help="For a CSV file that isn't Unicode, such as windows-1252."),
]
IdColumn = Annotated[str | None, typer.Option("--id-column", metavar="COLUMN", help="The table's column of ids.")]
NameColumn = Annotated[str | None, typer.Option("--name-column", metavar="COLUMN", help="Its column of names.")]
FileColumn = Annotated[str | None, typer.Option("--file-column", metavar="COLUMN", help="Its column of photos.")]

MinFaceSize = Annotated[
    float | None, typer.Option(metavar="PIXELS", help="Height of the smallest face to detect. [default: by image size]")
]
MinConfidence = Annotated[
    float | None, typer.Option(metavar="P", help="Lowest detection confidence, from 0 to 1. [default: the detector's]")
]
Pipeline = Annotated[str, typer.Option(metavar="NAME", help="default, or paper for the method of Urschler et al.")]
Appearance = Annotated[Path | None, typer.Option(metavar="FILE", help="Your own appearance model of the eyes.")]
DetectionPlot = Annotated[
    Path | None, typer.Option(metavar="PATH", help="Plot each detection: a directory, or a .png for one photo.")
]

GalleryPath = Annotated[Path, typer.Argument(metavar="GALLERY", help="The gallery's file, such as people.facewarp.")]
Csv = Annotated[bool, typer.Option("--csv", help="Print CSV.")]
SamePeople = Annotated[
    bool, typer.Option("--same-people", help="Ids that are enrolled already mean the same people here.")
]
FalseAcceptRate = Annotated[
    float,
    typer.Option(
        "--false-accept-rate", metavar="RATE", help="The target FPIR: the fraction of non-mated probes accepted."
    ),
]

PlotFile = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Plot the explanation, as .png, .jpg, .svg or .pdf.")
]
