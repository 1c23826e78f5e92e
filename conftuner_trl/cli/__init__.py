"""The `conftuner` command: argument parsing and printing only."""

import io
import logging
import os
import sys
import traceback
from collections.abc import Sequence

from conftuner_trl.cli.parser import build_parser
from conftuner_trl.errors import ConfTunerError, is_out_of_memory
from conftuner_trl.outputs import as_private_as
from conftuner_trl.storage import default_cache_dir

_OUT_OF_MEMORY = (
    "Error: Out of memory. Lower generation_batch_size or per_device_train_batch_size, or set "
    "activation_checkpointing or load_in_4bit. The answers so far are cached."
)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status. An error that the user can put right is printed as one line."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a user's text is printed, and the terminal may not have its letters
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = build_parser()
    words = list(sys.argv[1:] if argv is None else argv)
    if words[:1] == ["run"] and {"-h", "--help"}.intersection(words):  # after the recipe, it would be read as a key
        words = ["run", "--help"]
    args, others = parser.parse_known_args(words)
    if "takes_keys" in args:
        args.overrides = others
    elif others:
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    logger = logging.getLogger("conftuner_trl")
    logger.setLevel(logging.INFO)
    logger.handlers = [logging.StreamHandler()]
    # On some CPUs, importing bitsandbytes warns of a missing kernel for repacked weights, which we never use.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    try:
        named = [getattr(args, key, None) for key in ("file", "labels", "data")]
        places = [default_cache_dir(), *(getattr(args, key, None) for key in ("output", "save", "cache_dir"))]
        with as_private_as(
            filter(None, [*named, *getattr(args, "files", ())]), [os.path.expanduser(p) for p in places if p]
        ):
            status = args.command(args) or 0
    except (ConfTunerError, OSError) as error:
        print("Error:", *str(error).split(), file=sys.stderr)
        return args.error_status
    except Exception as error:
        if isinstance(error, MemoryError | RuntimeError) and is_out_of_memory(error):
            print(_OUT_OF_MEMORY, file=sys.stderr)
        elif args.error_status == 1:
            raise
        else:  # Python would exit with 1, which for this command means something else
            traceback.print_exc()
        return args.error_status
    if "WORLD_SIZE" in os.environ:  # set by launchers; other commands needn't import torch
        from conftuner_trl.distributed import close_group_at_exit

        close_group_at_exit()
    return status
