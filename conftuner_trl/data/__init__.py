"""Questions, from files, Hub datasets and named tasks."""

from collections.abc import Callable
from typing import Any

from conftuner_trl.wings import find


def on_demand(name: str) -> Callable[..., Any]:
    """The `module:function` of this folder, for a table of readers. Its module is imported when it is first called."""
    return lambda *arguments: find(f"data.{name}")(*arguments)
