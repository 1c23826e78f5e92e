"""What a column of labels means: whether high means right or wrong, and whether it is users' feedback."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from conftuner_trl.data.answered import METRIC_KEYS, THUMB
from conftuner_trl.data.cells import opened, read_grade, without_comment
from conftuner_trl.data.columns import Columns
from conftuner_trl.data.files import Table, column_key
from conftuner_trl.data.paths import at_path
from conftuner_trl.errors import ConfTunerError

# Words in a label's name. A fault may score high for a wrong reply, though tools differ. A merit does for a right one.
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
# These say what a reply is. Any other word only says yes or no to what its column asks.
_VERDICT = re.compile(r"(?:in)?correct|right|wrong|pass|fail|good|bad|thumbs|up|down|(?:dis)?like|👍|👎")
# In an object that holds a label, these keys say what it scores. At the top of a row, they are the call's.
_NESTED_KIND_KEYS = ("name", "key", "type")


def _words(name: str) -> str:
    return column_key(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name))


def meaning_of(
    table: Table, paths: list[str], cells: list[Any], columns: Columns, kinds: Sequence[str] = ()
) -> tuple[Callable[[Any], bool | None], bool, list[str]]:
    """For the label `cells` at those `paths`: how to read one, whether users volunteered them, and notes to show.

    `kinds` are what a file of labels says that they score, such as `hallucination`.
    """
    names = [*paths, *_names_beside(table, paths)]
    read = _grade_reader(columns, names, cells, kinds)
    return read, _are_thumbs([*names, *kinds], cells), _no_vote_note(columns, cells)


def _names_beside(table: Table, paths: Iterable[str]) -> list[str]:
    """What the rows call the labels at those paths: by a key beside the label, or inside it."""
    found = set()
    for path in paths:
        for _, row in table:
            parent, own = at_path(row, path.rpartition(".")[0]), opened(row.get(path))
            found |= {key for key in own if THUMB.search(str(key))} if isinstance(own, dict) else set()
            for place in (parent, own):
                keys = METRIC_KEYS if place is row else (*METRIC_KEYS, *_NESTED_KIND_KEYS)
                found |= {place[key] for key in keys if isinstance(place, dict) and isinstance(place.get(key), str)}
    return sorted(found)


def sounds_like_label(name: str) -> bool:
    """Whether a column of that name may say if replies are right."""
    return bool(_OF_A_FAULT.search(_words(name)) or _OF_A_MERIT.search(_words(name)))


def _grade_reader(
    columns: Columns, names: Iterable[str], cells: Iterable[Any], kinds: Sequence[str]
) -> Callable[[Any], bool | None]:
    """How to read the `cells` of the columns with those `names`, which score those `kinds` of thing.

    If the names suggest that high means wrong, `label_means` must be given. In a column with -1, a 0 is no vote.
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
    read = _read_inverted_grade if columns.label_means == "wrong" else read_grade
    has_neutral = _no_vote_note(columns, cells)
    return lambda cell: None if has_neutral and _spelled(cell) == "0" else read(cell, columns.correct_from)


def _read_inverted_grade(value: Any, wrong_from: float | None = None) -> bool | None:
    """`read_grade` for a column that says whether a reply is wrong. A word such as `correct` keeps its meaning."""
    grade, word = read_grade(value, wrong_from), str(without_comment(value)).strip().casefold()
    return grade if grade is None or _VERDICT.match(word) else not grade


def _no_vote_note(columns: Columns, cells: Iterable[Any]) -> list[str]:
    """A note for the user if the labels have both -1 and 0, where 0 means that nobody voted. Otherwise empty."""
    has_neutral = columns.correct_from is None and {"-1", "0"} <= set(map(_spelled, cells))
    return ["The labels have both -1 and 0, so 0 is taken for no vote."] * has_neutral


def _spelled(cell: Any) -> str:
    return str(cell).strip().removesuffix(".0")


def _are_thumbs(names: Iterable[str], cells: Iterable[Any]) -> bool:
    """Whether the labels' names or values mark them as users' feedback, which is no random sample of the replies."""
    return any(_OF_USERS.search(_words(name)) for name in names) or any(
        isinstance(cell, str) and THUMB.search(cell.casefold()) for cell in cells
    )
