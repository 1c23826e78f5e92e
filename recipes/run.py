"""accelerate launch recipes/run.py RECIPE [--key value ...]"""

import sys

from conftuner_trl.cli import main

if __name__ == "__main__":
    sys.exit(main(["run", *sys.argv[1:]]))
