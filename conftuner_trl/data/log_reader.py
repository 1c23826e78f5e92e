"""The core's only way into `traffic/logs/`, which reads exported logs.

The core reads plain columns and OpenAI's chat messages itself. It comes here only once it has met something else: a
vendor's form of message, a second file of labels, users' thumbs, our server's log, or a log's unexplained column.
"""

from collections.abc import Callable
from functools import cache
from pkgutil import resolve_name
from typing import Any

from conftuner_trl.errors import ConfTunerError


class NoLogReaderError(ConfTunerError):
    """The data needs the reader of logs, and this installation lacks it."""


@cache
def log_reader(name: str) -> Callable[..., Any]:
    """The function of `traffic/logs/` that is named as `module:function`."""
    try:
        return resolve_name(f"conftuner_trl.traffic.logs.{name}")
    except ModuleNotFoundError as error:
        raise NoLogReaderError(
            "the data has more than plain columns and OpenAI's messages, and conftuner_trl/traffic/, which reads logs, "
            "is missing. Restore it, or name the other columns in --ignore_columns"
        ) from error
