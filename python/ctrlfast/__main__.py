"""`python -m ctrlfast` is the `ctrlfast` command."""

import sys

from ctrlfast._cli import main

if __name__ == "__main__":
    sys.exit(main())
