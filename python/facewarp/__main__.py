"""`python -m facewarp`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    # `-m` puts the current directory first on the path. It may hold uploads, so import nothing more from it.
    if not sys.flags.safe_path and Path(sys.path[0]) == Path.cwd() != Path(__file__).parents[1]:
        del sys.path[0]

    from .cli import main

    main()
