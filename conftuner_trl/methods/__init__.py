"""The ways of giving a model a confidence: ConfTuner, and the baselines of its paper. A recipe's `method` picks one."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

from conftuner_trl.errors import ConfTunerError

if TYPE_CHECKING:
    from conftuner_trl.methods.base import Method

# Given as text, so that a run imports only the trainers that it uses.
METHODS = {
    "conftuner": "conftuner_trl.methods.conftuner:ConfTuner",
    "ensemble": "conftuner_trl.methods.ensemble:Ensemble",
    "lacie": "conftuner_trl.methods.lacie:Lacie",
    "sayself": "conftuner_trl.methods.sayself:SaySelf",
}


def get_method(name: str) -> "Method":
    """A new instance of the method with that name."""
    if name not in METHODS:
        raise ConfTunerError(f"Unknown method {name!r}. Choose one of: {', '.join(METHODS)}.")
    return resolve_name(METHODS[name])()
