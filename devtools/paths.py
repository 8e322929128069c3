"""The directories of the data sets and of the baseline's models.

Every benchmark takes `--data DIR` and `--peers DIR`. The variables FACEWARP_DATA and FACEWARP_PEERS give their
defaults. `python -m bench.prepare` creates the data directory.
"""

import argparse
import os
import sys
from pathlib import Path


def _consume_path_options() -> None:
    """Move the two options from the command line to the environment, where child processes see them too."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--data", default=os.environ.get("FACEWARP_DATA"))
    parser.add_argument("--peers", default=os.environ.get("FACEWARP_PEERS"))
    options, sys.argv[1:] = parser.parse_known_args()
    if not options.data or not Path(options.data).is_dir():
        sys.exit("Give the data directory as --data DIR. `python -m bench.prepare` says how to make it.")
    os.environ["FACEWARP_DATA"] = options.data
    if options.peers:
        os.environ["FACEWARP_PEERS"] = options.peers


# Benchmarks list their files as they are imported. A test that imports one keeps its own command line.
if getattr(sys.modules["__main__"], "__package__", None) == "bench":
    _consume_path_options()

DATA_DIRECTORY = Path(os.environ.get("FACEWARP_DATA", "data")).resolve()
BASELINE_DIRECTORY = Path(os.environ.get("FACEWARP_PEERS", DATA_DIRECTORY / "peers")).resolve()
