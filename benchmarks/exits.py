"""Count the two-process runs that don't exit cleanly, while other processes keep every core busy.

Each is a script that calls `run()` on a tiny random model. They are forked from this one, which has the imports done.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile

from scaling import write_tiny_job

import conftuner_trl.run.stages  # noqa: F401
from conftuner_trl.bundled import run_script
from conftuner_trl.run.recipe import parse_recipe


def one_process(flags: list[str], rank: int, port: int) -> None:
    places = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "MASTER_PORT": port}
    os.environ.update({key: str(value) for key, value in places.items()}, MASTER_ADDR="127.0.0.1")
    sys.stdout = sys.stderr
    sys.setswitchinterval(5)  # the main thread keeps the GIL for longer, which makes a race at exit far likelier
    run_script(parse_recipe(["smollm2", *flags]))
    sys.exit()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=30)
    parser.add_argument("--port", type=int, default=29600, help="the first of the loopback ports to use")
    parser.add_argument("--load", type=int, default=os.cpu_count(), help="how many busy processes")
    args, scratch, failed = parser.parse_args(), tempfile.mkdtemp(), 0
    settings = write_tiny_job(12, scratch) | {"train_data": f"{scratch}/rows.jsonl", "cache_dir": f"{scratch}/cache"}
    spin = f"import os\nwhile os.getppid() == {os.getpid()}: pass"
    for _ in range(args.load):
        subprocess.Popen([sys.executable, "-c", spin])
    for number in range(args.runs):
        keys = settings | {"output_dir": f"{scratch}/{number}", "max_steps": 1, "examples": "[]"}
        children = []
        for rank in range(2):
            children.append(os.fork())
            if not children[-1]:
                one_process([f"--{key}={value}" for key, value in keys.items()], rank, args.port + number)
        failed += any([os.waitpid(child, 0)[1] for child in children])  # noqa: C419
    shutil.rmtree(scratch)
    print(f"{args.runs - failed} of {args.runs} runs exited cleanly.")


if __name__ == "__main__":
    main()
