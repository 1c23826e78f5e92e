"""What a column of labels means: which way round it is, and whether users chose to give it."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from conftuner_trl.data.cells import read_grade, read_inverted_grade
from conftuner_trl.data.columns import Columns
from conftuner_trl.data.files import column_key
from conftuner_trl.errors import ConfTunerError

# Words in the name of a label. The first kind is high for a wrong reply, or may be: tools differ.
_OF_A_FAULT = re.compile(
    r"hallucin|error|wrong|incorrect|inaccura|invalid|toxic|harm|fail|fabricat|contradict|mistake|flag|reject|dislike|"
    r"down|false|risk|(?:^|_)(?:bad|not|no|non)(?:_|$)|(?:^|_)un(?:supported|faithful|grounded|helpful|safe|true)"
)
_OF_A_MERIT = re.compile(
    r"correct|accura|faithful|grounded|supported|factual|truthful|valid|helpful|quality|pass|approv|accept|"
    r"feedback|thumb|vote|rating|like|stars|(?:^|_)(?:right|good|ok)(?:_|$)|^(?:user_)?(?:score|label|grade|verdict)$"
)
_OF_USERS = re.compile(r"feedback|thumb|vote|rating|like|stars|csat|reaction|(?:^|_)user(?:_|$)")
_THUMB = re.compile(r"thumb|vote|like|^up$|^down$|👍|👎")


def sounds_like_label(name: str) -> bool:
    """Whether a column of that name may say if replies are right."""
    return bool(_OF_A_FAULT.search(column_key(name)) or _OF_A_MERIT.search(column_key(name)))


def grade_reader(
    columns: Columns, names: Iterable[str], cells: Iterable[Any], kinds: Iterable[str] = ()
) -> Callable[[Any], bool | None]:
    """How to read the `cells` of the columns with those `names`, which score those `kinds` of thing.

    A direction that the names leave in doubt is asked for. Beside -1, a 0 is no vote.
    """
    if columns.label_means not in (None, "right", "wrong"):
        raise ConfTunerError(f"label_means is {columns.label_means!r}. Give right or wrong.")
    doubtful = [
        name for name in (*names, *kinds) if _OF_A_FAULT.search(re.sub("up_?(?:or_)?down", "", column_key(name)))
    ]
    doubtful += [kind for kind in kinds if not _OF_A_MERIT.search(column_key(kind))]
    if doubtful and not columns.label_means:
        raise ConfTunerError(
            f"The labels are named {doubtful[0]!r}, so a high one may mean a right reply or a wrong one. Say which "
            "with --label_means right or --label_means wrong."
        )
    read = read_inverted_grade if columns.label_means == "wrong" else read_grade
    has_neutral = no_vote_note(columns, cells)
    return lambda cell: None if has_neutral and _spelled(cell) == "0" else read(cell, columns.correct_from)


def no_vote_note(columns: Columns, cells: Iterable[Any]) -> list[str]:
    """What to say of labels in which 0 means that nobody voted. Nothing, for any others."""
    has_neutral = columns.correct_from is None and {"-1", "0"} <= set(map(_spelled, cells))
    return ["The labels have both -1 and 0, so 0 is taken for no vote."] * has_neutral


def _spelled(cell: Any) -> str:
    return str(cell).strip().removesuffix(".0")


def are_thumbs(names: Iterable[str], cells: Iterable[Any]) -> bool:
    """Whether labels with those names or values are the kind that users give when they feel like it."""
    return any(_OF_USERS.search(column_key(name)) for name in names) or any(
        isinstance(cell, str) and _THUMB.search(cell.casefold()) for cell in cells
    )
