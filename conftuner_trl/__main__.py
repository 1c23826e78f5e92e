"""`python -m conftuner_trl`, which `accelerate launch -m` needs outside a checkout."""

import sys

from conftuner_trl.cli import main

if __name__ == "__main__":
    sys.exit(main())
