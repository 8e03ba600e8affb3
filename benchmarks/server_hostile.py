"""Another name for `python -m benchmarks.server.hostile`."""

import sys

from benchmarks.server.hostile import main

if __name__ == "__main__":
    sys.exit(main())
