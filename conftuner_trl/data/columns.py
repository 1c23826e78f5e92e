"""The usual names of a dataset's columns, and the flags that say how to read a file."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from conftuner_trl.data.files import FileFormat, Table, column_key
from conftuner_trl.options import option

SYSTEM_KEYS = ("system", "system_prompt", "system_message", "system_instruction", "systeminstruction", "instructions")
# For each key of a record, the column names that usually hold it, best first.
USUAL_NAMES = {
    "id": "id question_id qid",
    "row_group": "row_group conversation_id session_id thread_id chat_id conversationid sessionid threadid chatid "
    "metadata_conversation_id metadata_session_id metadata_thread_id",
    "question": "question questions prompt query problem input q instruction "
    "user_input user_message user_query inputs request text sentence",
    "messages": "messages conversation conversations contents input_messages llm_input_messages gen_ai_input_messages",
    "system": " ".join([*SYSTEM_KEYS, "gen_ai_system_instructions"]),
    "history": "chat_history history",
    "tools": "tools functions toolconfig tool_config tool_definitions llm_tools gen_ai_tool_definitions",
    "choices": "choices options",
    "references": "references reference reference_answer correct_answers correct_answer accepted_answers "
    "expected_answer expected expected_output gold_answer gold ground_truth answers answer answerkey answer_key key "
    "target solution a output label",
    "context": "context contexts passage passages "
    "retrieved_contexts retrieved_context retrieval_context documents "
    "retrieved_documents retrieved_docs source_documents docs chunks document",
    "response": "response model_response model_answer model_output prediction completion actual_output reply "
    "generation assistant_response outputs output_messages llm_output_messages gen_ai_output_messages",
    "correct": "correct is_correct correctness grade label feedback user_feedback thumbs vote rating user_rating",
    "wrong_spans": "wrong_spans",
    "audit": "audit",
    "volunteered": "volunteered",
    "confidence": "confidence conf probability",
}
# The keys under which a LangChain chain or a similar pipeline returns its reply.
OUTPUT_KEYS = ("output", "answer", "result", "response", "text", "content", "output_text", "generation")
FLAG_OF = {key: f"{key}_column" for key in USUAL_NAMES} | {"references": "answer_column", "row_group": "group_column"}
# For each key of a record, the spellings of its column. Options in columns of their own are `A`, `B` and so on.
Found = dict[str, list[str]]


@dataclass
class Columns:
    """How to read a file: the names of columns that aren't among the usual ones, its encoding and so on."""

    question_column: str | None = option(None, "The column of questions.")
    answer_column: str | None = option(None, "The column of accepted answers.")
    answer_separator: str | None = option(None, "What separates answers within one cell.")
    context_column: str | None = option(None, "Text shown before the question. Separate several with commas.")
    response_column: str | None = option(None, "The replies, in a log already answered.")
    correct_column: str | None = option(None, "The grades, in a log already graded, or `none`.")
    confidence_column: str | None = option(None, "The confidences, in a log that has them.")
    choices_column: str | None = option(None, "The lists of options, for multiple choice.")
    answer_format: str | None = option(None, "How an answer names its option: label, text, index0 or index1.")
    user_template: str | None = option(None, "With own_prompt: the user's message, with {column} for each column.")
    encoding: str | None = option(None, "A text file's encoding, such as cp1252 or utf-16. By default, UTF-8.")
    sheet: str | None = option(None, "The sheet to read in a workbook.")
    group_column: str | None = option(None, "Equal for rows that belong together, such as a chat's id.")
    wrong_spans_column: str | None = option(None, "The [start, end] offsets of what is wrong in each reply.")
    messages_column: str | None = option(None, "The conversations, in any common form.")
    system_column: str | None = option(None, "System prompts that stand beside the conversations.")
    id_column: str | None = option(None, "The rows' ids.")
    correct_from: float | None = option(None, "For grades on a scale, the lowest that is right, such as 4 of 5 stars.")
    label_means: str | None = option(None, "What a label of 1, yes or a high score says of the reply: right or wrong.")
    ignore_columns: str | None = option(None, "Columns of text that the writer didn't see, separated by commas.")
    replies_are_answers: bool = option(False, "The file's replies are accepted answers, as in one for fine-tuning.")
    labels: str | None = option(None, "A second file, which holds the grades.")
    join: str | None = option(None, "The column that links the labels to the rows, or ROWS_COLUMN=LABELS_COLUMN.")
    only_rows: str | None = option(None, "COLUMN=VALUE: read only those rows, such as type=GENERATION.")
    only_labels: str | None = option(None, "COLUMN=VALUE: read only those labels, such as name=user-feedback.")
    skip_bad_rows: bool = option(False, "Go on without the rows that can't be read, and keep them with the reason.")

    def remembered(self) -> dict[str, Any]:
        """The flags that a run saves, since they hold for any later file of the same shape."""
        kept = [name for name in FLAGS if name.endswith("_column")] + _ALSO_REMEMBERED.split()
        return {name: value for name in kept if (value := getattr(self, name)) is not None}

    def with_remembered(self, remembered: Mapping[str, Any], table: Table) -> "Columns":
        """These flags, with the unset ones taken from a run's `remembered`, unless the table lacks their column."""
        from conftuner_trl.data.paths import has_path, meets

        def applies(name: str, value: Any) -> bool:
            path, is_path = str(value), name.endswith("_column")
            if name == "label_means":  # it is about the run's own column of labels
                return has_path(table, str(remembered.get("correct_column")))
            if name == "only_rows":
                return any(meets(row, str(value)) for _, row in table)
            is_path = is_path and value != "none"
            path = path.partition(",")[0] if name == "context_column" else path
            return not is_path or bool(self.labels and name == "correct_column") or has_path(table, path)

        known = {name: value for name, value in remembered.items() if name in FLAGS and getattr(self, name) is None}
        return replace(self, **{name: value for name, value in known.items() if applies(name, value)})

    def named(self) -> dict[str, str]:
        """The columns that the user has named, by the record's key."""
        named = {key: name for key, setting in FLAG_OF.items() if (name := getattr(self, setting, None))}
        if "context" in named:  # each further column of documents gets a key of its own
            first, *others = map(str.strip, named["context"].split(","))
            named |= {"context": first} | {f"context:{name}": name for name in others}
        return {key: name for key, name in named.items() if (key, name) != ("correct", "none")}

    def ignored(self) -> list[str]:
        """The columns that the user has said mean nothing here."""
        return [name.strip() for name in (self.ignore_columns or "").split(",") if name.strip()]

    def file_format(self) -> FileFormat:
        """What the file's reader needs to know."""
        headings = {*" ".join(USUAL_NAMES.values()).split(), *map(column_key, self.named().values())}
        return FileFormat(headings, self.encoding, self.sheet, self.skip_bad_rows)


FLAGS = [key.name for key in fields(Columns)]
_ALSO_REMEMBERED = "answer_separator answer_format correct_from only_rows label_means ignore_columns"


def is_our_log(table: Table) -> bool:
    """Whether the table is a log from `conftuner serve`, or a sheet from `conftuner sample` for people to label."""
    marks = ({"id", "served_at", "messages", "correct"}, {"audit", "messages", "response", "correct"})
    return bool(table) and any(mark <= set(table[0][1]) for mark in marks)


def has_our_replies(table: Table) -> bool:
    """Whether this package wrote the table. Its replies are then text, even where they look like JSON messages."""
    return is_our_log(table) or any("scored_by" in row or "rated_by" in row for _, row in table[:1])
