"""What a column of labels means: which way round it is, and whether users chose to give it."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from conftuner_trl.data.cells import read_grade, read_inverted_grade
from conftuner_trl.data.columns import Columns
from conftuner_trl.data.files import Table, column_key
from conftuner_trl.data.paths import at_path, opened
from conftuner_trl.errors import ConfTunerError

# Words in the name of a label. The first kind is high for a wrong reply, or may be: tools differ.
_OF_A_FAULT = re.compile(
    r"hallucin|error|wrong|incorrect|inaccura|invalid|toxic|harm|fail|fabricat|contradict|mistake|flag|reject|dislike|"
    r"down|false|risk|defect|issue|problem|made_up|mislead|violat|complain|negativ|disapprov|nonfactual|"
    r"(?:^|_)(?:bad|not|no|non|lies?|low|poor)(?:_|$)|"
    r"(?:^|_)un(?:support|faithful|grounded|helpful|safe|true|accept|reliab|satisf|verif)"
)
_OF_A_MERIT = re.compile(
    r"correct|accura|faithful|grounded|supported|factual|truthful|valid|helpful|quality|pass|approv|accept|"
    r"feedback|thumb|vote|rating|like|stars|(?:^|_)(?:right|good|ok)(?:_|$)|^(?:user_)?(?:score|label|grade|verdict)$"
)
_OF_USERS = re.compile(
    r"feedback|thumb|vote|rating|like|stars|csat|reaction|helpful|useful|satisf|customer|(?:^|_)(?:user|nps)(?:_|$)"
)
_THUMB = re.compile(r"thumb|vote|like|^up$|^down$|👍|👎")
# Beside a label, these keys say what it scores. In a row of its own, `name` and `key` are the call's.
_KIND_KEYS, _NESTED_KIND_KEYS = ("metric", "metric_name", "score_name", "evaluator"), ("name", "key", "type")


def _words(name: str) -> str:
    return column_key(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name))


def names_beside(table: Table, paths: Iterable[str]) -> list[str]:
    """What the rows call the labels at those paths: by a key beside the label, or inside it."""
    found = set()
    for path in paths:
        for _, row in table:
            parent, own = at_path(row, path.rpartition(".")[0]), opened(row.get(path))
            found |= {key for key in own if _THUMB.search(str(key))} if isinstance(own, dict) else set()
            for place in (parent, own):
                keys = _KIND_KEYS if place is row else (*_KIND_KEYS, *_NESTED_KIND_KEYS)
                found |= {place[key] for key in keys if isinstance(place, dict) and isinstance(place.get(key), str)}
    return sorted(found)


def sounds_like_label(name: str) -> bool:
    """Whether a column of that name may say if replies are right."""
    return bool(_OF_A_FAULT.search(_words(name)) or _OF_A_MERIT.search(_words(name)))


def grade_reader(
    columns: Columns, names: Iterable[str], cells: Iterable[Any], kinds: Sequence[str] = ()
) -> Callable[[Any], bool | None]:
    """How to read the `cells` of the columns with those `names`, which score those `kinds` of thing.

    A direction that the names leave in doubt is asked for. Beside -1, a 0 is no vote.
    """
    if columns.label_means not in (None, "right", "wrong"):
        raise ConfTunerError(f"label_means is {columns.label_means!r}. Give right or wrong.")
    faults = [name for name in (*names, *kinds) if _OF_A_FAULT.search(re.sub("up_?(?:or_)?down", "", _words(name)))]
    merits = [kind for kind in kinds if kind not in faults and _OF_A_MERIT.search(_words(kind))]
    if merits and (opposite := [kind for kind in kinds if kind in faults]):
        raise ConfTunerError(
            f"{merits[0]!r} and {opposite[0]!r} may point opposite ways. Choose one with --only_labels."
        )
    doubtful = faults + [kind for kind in kinds if kind not in merits]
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
    return any(_OF_USERS.search(_words(name)) for name in names) or any(
        isinstance(cell, str) and _THUMB.search(cell.casefold()) for cell in cells
    )
