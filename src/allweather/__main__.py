"""`python -m allweather`."""

import sys

from allweather.cli import main

if __name__ == "__main__":
    sys.exit(main())
