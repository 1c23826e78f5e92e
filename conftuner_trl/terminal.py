"""How a script or a command behaves in a terminal: it shows progress, and prints a user's error as one line."""

import io
import logging
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from conftuner_trl.errors import ConfTunerError, is_out_of_memory

_OUT_OF_MEMORY = (
    "Error: Out of memory. Lower generation_batch_size or per_device_train_batch_size, or set "
    "activation_checkpointing or load_in_4bit. The answers so far are cached."
)


@contextmanager
def command_line(error_status: int = 1) -> Iterator[None]:
    """Log what the job does. At an error that the user can put right, print it and exit with `error_status`."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a user's text is printed, and the terminal may not have its letters
        sys.stdout.reconfigure(errors="backslashreplace")
    logger = logging.getLogger("conftuner_trl")
    logger.setLevel(logging.INFO)
    logger.handlers = [logging.StreamHandler()]
    # On some CPUs, importing bitsandbytes warns of a missing kernel for repacked weights, which we never use.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    try:
        yield
    except Exception as error:
        if isinstance(error, ConfTunerError | OSError):
            print("Error:", *str(error).split(), file=sys.stderr)
        elif isinstance(error, MemoryError | RuntimeError) and is_out_of_memory(error):
            print(_OUT_OF_MEMORY, file=sys.stderr)
        elif error_status == 1:
            raise
        else:  # Python would exit with 1, which for this command means something else
            traceback.print_exc()
        raise SystemExit(error_status) from None
    if "WORLD_SIZE" in os.environ:  # set by launchers; other commands needn't import torch
        from conftuner_trl.distributed import close_group_at_exit

        close_group_at_exit()
