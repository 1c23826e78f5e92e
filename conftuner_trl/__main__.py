"""`python -m conftuner_trl`, which `accelerate launch -m` needs outside a checkout."""

import sys

from .cli import main

if __name__ == "__main__":
    sys.exit(main())
