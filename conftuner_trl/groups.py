"""Which rows are not independent evidence. Splits, folds, intervals and a threshold's guarantee all go by these groups.

A row that names its `row_group` is in that one. The others are joined if they ask the same question, are turns of one
chat, or share a long document.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from conftuner_trl.records import Record, by_question, whole_question
from conftuner_trl.storage import fingerprint

# A document has a line or a paragraph of this many characters, and is known by as many at either end of that.
_DOCUMENT_CHARACTERS = 160
# Text that more than this share of the questions have is the application's own prompt, and no document.
_PROMPT_SHARE = 1 / 3
# So is text that fills this share of each file that has it, or that very many questions have in their system message.
_TASK_SHARE, _FEWEST_OF_A_TASK, _MOST_WITH_A_SYSTEM_DOCUMENT = 0.5, 3, 30
# An exchange that chats go on from in this many ways is a stock one, such as a greeting, and no one chat's.
_STOCK_CONTINUATIONS = 3
Links = Iterator[Sequence[int]]


def group_numbers(records: Sequence[Record], files: Sequence[int] | None = None) -> list[int]:
    """Each row's group, numbered from 0 in the order that they first appear.

    `files` numbers the file of each row, if they come from several. Each file may have a prompt of its own.
    """
    leader = list(range(len(records)))

    def find(row: int) -> int:
        while leader[row] != row:
            leader[row] = leader[leader[row]]
            row = leader[row]
        return row

    named = defaultdict(list)
    for row, record in enumerate(records):
        named[record.get("row_group")].append(row)
    unnamed = named.pop(None, [])
    links = _links([records[row] for row in unnamed], [files[row] if files else 0 for row in unnamed])
    found = ([unnamed[i] for i in rows] for rows in links)
    for first, *others in (*named.values(), *found):
        for other in others:
            leader[find(other)] = find(first)
    numbers: dict[int, int] = {}
    return [numbers.setdefault(find(row), len(numbers)) for row in range(len(records))]


def by_group(records: Iterable[Record]) -> list[list[Record]]:
    """The rows of each group."""
    records, groups = list(records), defaultdict(list)
    for number, record in zip(group_numbers(records), records, strict=True):
        groups[number].append(record)
    return list(groups.values())


def with_groups(records: Sequence[Record], files: Sequence[int] | None = None) -> list[Record]:
    """The records, each naming its `row_group`. A few of them may no longer show what the whole file does."""
    names: dict[int, str] = {}
    return [
        record | {"row_group": record.get("row_group") or names.setdefault(number, _name(number, record))}
        for number, record in zip(group_numbers(records, files), records, strict=True)
    ]


def _name(number: int, first: Record) -> str:
    """A group's name, taken from its first question so that other files' groups get other names."""
    question = whole_question(first)
    return f"g{fingerprint(question if question[0] else number)[:12]}"


def _links(records: list[Record], files: list[int]) -> Links:
    """Sets of rows that belong together, by their indices."""
    distinct = [record.copy() for record in records]  # a list may hold one record twice
    index = {id(record): i for i, record in enumerate(distinct)}
    questions = [[index[id(record)] for record in rows] for rows in by_question(distinct).values()]
    yield from questions
    yield from _chats(records)
    firsts = [rows[0] for rows in questions]
    documents = _documents([records[row] for row in firsts], [files[row] for row in firsts])
    yield from ([firsts[i] for i in rows] for rows in documents)


def _chats(records: list[Record]) -> Links:
    """A row is joined to those that have its last exchange earlier in their conversation.

    The worked examples in a prompt are no row's last exchange, so they join nothing.
    """
    ending, passing = defaultdict(list), defaultdict(list)
    for row, record in enumerate(records):
        turns = [(t["role"], t["content"].strip()) for t in record.get("messages") or () if t["role"] != "system"]
        turns = turns or [("user", record.get("question") or "")]
        asked: tuple[str, ...] = ()
        for i, (role, text) in enumerate(turns):
            asked += (text,) if role == "user" else ()
            if role == "assistant" and asked:
                following = next((text for role, text in turns[i:] if role == "user"), "")
                # An application may drop the oldest turns, so the last exchange alone counts too.
                for key in {(asked, text), (asked, None), (asked[-1], text)}:
                    passing[key].append((row, (asked, following)))
        reply = None if record.get("response") is None or record.get("tool_calls") else str(record["response"]).strip()
        for key in ((asked, reply), (asked[-1], reply)) if asked else ():
            ending[key].append((row, asked))
    for key, earlier in ending.items():
        later = passing.get(key, [])
        if len({asked for _, asked in earlier}) == 1 and 0 < len({way for _, way in later}) < _STOCK_CONTINUATIONS:
            yield [earlier[0][0], *(row for row, _ in later)]


def _documents(questions: list[Record], files: list[int]) -> Links:
    """Each question is joined to those that share its longest document. Joining by all would chain them."""
    marks = list(map(_document_marks, questions))
    holders = defaultdict(list)
    for i, found in enumerate(marks):
        for mark in found:
            holders[mark].append(i)
    most, sizes = max(2, _PROMPT_SHARE * len(questions)), Counter(files)
    for mark, rows in holders.items():
        by_file = Counter(files[i] for i in rows)
        fills_its_files = all(
            count >= max(_FEWEST_OF_A_TASK, _TASK_SHARE * sizes[file]) for file, count in by_file.items()
        )
        if fills_its_files or sum(_is_instruction(questions[i], mark) for i in rows) > _MOST_WITH_A_SYSTEM_DOCUMENT:
            rows.clear()
    chosen = defaultdict(list)
    for i, found in enumerate(marks):
        if shared := [mark for mark in found if 1 < len(holders[mark]) <= most < len(questions)]:
            chosen[max(shared, key=found.__getitem__)].append(i)
    yield from chosen.values()


def _is_instruction(record: Record, mark: str) -> bool:
    return any(mark in turn["content"] for turn in record.get("messages") or () if turn["role"] == "system")


def _document_marks(record: Record) -> dict[str, int]:
    """Both ends of each long text, paragraph and line that the model was given, with that text's length."""
    given = [turn["content"] for turn in record.get("messages") or () if turn["role"] != "assistant"]
    marks: dict[str, int] = {}
    for text in filter(None, [record.get("context"), *(given or [record.get("question")])]):
        for part in map(str.strip, (text, *text.split("\n\n"), *text.split("\n"))):
            if len(part) >= _DOCUMENT_CHARACTERS:
                for mark in (part[:_DOCUMENT_CHARACTERS], part[-_DOCUMENT_CHARACTERS:]):
                    marks.setdefault(mark, len(part))
    return marks
