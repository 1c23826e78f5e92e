"""Say how a file was read: which column was taken for what, what was left, the counts, and one conversation."""

from itertools import islice

from conftuner_trl.data.chat_forms import is_chat
from conftuner_trl.data.columns import FLAG_OF
from conftuner_trl.data.conversations import whole_conversation
from conftuner_trl.data.paths import opened, texts_in
from conftuner_trl.data.reading import Reading
from conftuner_trl.prompting.json_replies import with_calls
from conftuner_trl.records import Record, is_gradable

_MEANINGS = {
    "row_group": "group",
    "question": "prompt",
    "system": "system prompt",
    "references": "accepted answers",
    "expected": "expected JSON",
    "context": "documents",
    "response": "reply",
    "correct": "label",
}
# Text of this many words, or in a column with such a name, looks like a prompt, a document or a reply.
_PROSE_WORDS = 6
_TELLING_NAMES = "prompt context doc source chunk passage instruction output reply history description".split()
_ROWS_SEARCHED, _SHOWN_CHARACTERS, _SHOWN_PROBLEMS = 1_000, 300, 3


def summarise(reading: Reading) -> str:
    """Several lines, for the user to check before any long work."""
    records = list(reading.records.values())
    taken = {name: _MEANINGS.get(key, key.replace("_", " ")) for key, names in reading.found.items() for name in names}
    outer = {str(name).partition(".")[0].partition("[")[0] for name in taken}
    left = [
        name
        for name in {name: 0 for i in reading.records for name in reading.table[i][1]}
        if name not in {*taken, *outer}
    ]
    lines = [f"Read {len(records)} rows of {reading.source}: {_counts(records)}."]
    lines.append(f"  Columns taken: {', '.join(f'{name} ({meaning})' for name, meaning in taken.items())}.")
    lines += [f"  Columns left as they are: {', '.join(map(str, left))}."] if left else []
    if unused := _unused_text(reading, set(taken)):
        flags = ", ".join(f"--{FLAG_OF[key]}" for key in ("context", "system", "response"))
        lines.append(f"  Warning: the model won't see the text in {', '.join(unused)}. If it should, see {flags}.")
    lines += (f"  {note}" for note in reading.notes)
    if skipped := reading.skipped():
        lines.append(f"  Skipped {len(skipped)} bad rows:")
        lines += (f"    {row['skip_reason']}" for row in skipped[:_SHOWN_PROBLEMS])
    if example := next((record for record in records if record.get("question") or record.get("messages")), None):
        lines.append(f"  The row with id {example['id']}, as the model will see it:")
        for turn in whole_conversation(example):
            text = " ".join(with_calls(turn["content"], turn.get("tool_calls", ())).split())
            half = _SHOWN_CHARACTERS // 2
            text = text if len(text) <= _SHOWN_CHARACTERS else f"{text[:half]} [...] {text[-half:]}"
            lines.append(f"    {turn['role']}: {''.join(filter(str.isprintable, text))}")
    return "\n".join(lines)


def _counts(records: list[Record]) -> str:
    grades = [record.get("correct") for record in records]
    gradable = sum(record.get("correct") is None and is_gradable(record) for record in records)
    counts = {
        "right": grades.count(True),
        "wrong": grades.count(False),
        "to be graded": gradable,
        "unlabelled": grades.count(None) - gradable,
        "with wrong spans": sum(bool(record.get("wrong_spans")) for record in records),
        "without a reply": sum(record.get("response") is None for record in records),
    }
    return ", ".join(f"{count} {kind}" for kind, count in counts.items() if count)


def _unused_text(reading: Reading, taken: set[str]) -> list[str]:
    """The paths of prose that is in no conversation, from rows spread over the file."""
    # A request or a response may hold more than its messages, so those columns are searched too.
    used = taken - {name for key in ("question", "messages", "response") for name in reading.found.get(key, ())}
    paths: dict[str, None] = {}
    for index, record in islice(reading.records.items(), 0, None, 1 + len(reading.records) // _ROWS_SEARCHED):
        turns = whole_conversation(record) if record.get("question") or record.get("messages") else []
        given = [*turns, *(record.get("tools") or ()), record.get("question"), record.get("response")]
        shown = [*(turn["content"] for turn in turns), *(text for _, text in texts_in(given, ""))]
        seen = " ".join(" ".join(shown).split())
        for name, cell in reading.table[index][1].items():
            for path, text in () if name in taken and not is_chat(opened(cell)) else texts_in(cell, str(name)):
                words, is_telling = text.split(), any(word in path.casefold() for word in _TELLING_NAMES)
                is_prose = len(words) >= (2 if is_telling else _PROSE_WORDS) or (len(text) > 40 and not text.isascii())
                is_used = any(f"{path}.".startswith(f"{name}.") for name in used)
                if is_prose and not is_used and " ".join(words) not in seen:
                    paths[path] = None
    return list(paths)
