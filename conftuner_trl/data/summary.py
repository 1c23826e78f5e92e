"""Say how a file was read: which column was taken for what, what was left, the counts, and one conversation."""

from conftuner_trl.data.conversations import whole_conversation
from conftuner_trl.data.reading import Reading
from conftuner_trl.prompting.json_replies import with_calls
from conftuner_trl.prompting.prompts import Prompt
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
_SHOWN_CHARACTERS, _SHOWN_PROBLEMS = 300, 3


def summarise(reading: Reading, prompt: Prompt | None = None) -> str:
    """Several lines, for the user to check before any long work. The example row is shown under the `prompt`."""
    records = list(reading.records.values())
    taken = {
        name: _MEANINGS.get(key.partition(":")[0], key.replace("_", " "))
        for key, names in reading.found.items()
        for name in names
    }
    outer = {str(name).partition(".")[0].partition("[")[0] for name in taken}
    names = dict.fromkeys(name for index in reading.records for name in reading.table[index][1])
    left = [name for name in names if name not in taken and name not in outer]
    lines = [f"Read {len(records)} rows of {reading.source}: {_counts(records)}."]
    lines.append(f"  Columns taken: {', '.join(f'{name} ({meaning})' for name, meaning in taken.items())}.")
    lines += [f"  Columns left as they are: {', '.join(map(str, left))}."] if left else []
    lines += (f"  {note}" for note in reading.notes)
    if skipped := reading.skipped():
        lines.append(f"  Skipped {len(skipped)} bad rows:")
        lines += (f"    {row['skip_reason']}" for row in skipped[:_SHOWN_PROBLEMS])
    if example := next((record for record in records if record.get("question") or record.get("messages")), None):
        lines.append(f"  The row with id {example['id']}, as the model will see it:")
        for turn in whole_conversation(example, prompt):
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
