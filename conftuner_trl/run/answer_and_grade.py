"""From questions to the graded answers that `ConfTunerTrainer` trains on, for a user's own script."""

from collections.abc import Callable
from typing import Any

from conftuner_trl.data.columns import Columns
from conftuner_trl.data.objects import as_table
from conftuner_trl.data.reading import BadRowError, read_rows
from conftuner_trl.data.tasks import Task
from conftuner_trl.distributed import map_across_processes
from conftuner_trl.errors import ConfTunerError, check_fraction
from conftuner_trl.evaluation.diagnosis import check_enough_graded
from conftuner_trl.grading import get_grader, grade
from conftuner_trl.grading.clarifying import ModelClarifier
from conftuner_trl.models.answering import answer
from conftuner_trl.models.loading import ModelSource
from conftuner_trl.models.local import LocalModel
from conftuner_trl.prompting.encoding import ChatEncoder, end_of_turn
from conftuner_trl.prompting.prompts import Prompt
from conftuner_trl.prompting.variety import LIMIT_FACTOR, asked_again
from conftuner_trl.records import Record
from conftuner_trl.rows.origins import as_varied
from conftuner_trl.storage import default_cache_dir


def answer_and_grade(
    model: Any,
    questions: Any,
    prompt: Prompt | None = None,
    grader: str | Callable[..., bool | None] = "auto",
    *,
    processing_class: Any = None,
    max_new_tokens: int | None = None,
    max_failed_share: float = 0.2,
    varied_prompt_share: float = 0.0,
    **columns: Any,
) -> list[Record]:
    """Have the model answer each question greedily, and mark each answer right or wrong.

    Args:
        model: a causal language model, or its name. The answers of a named one are cached.
        questions: a `Dataset`, a DataFrame or a list of rows, each with a question and its accepted answers.
        prompt: how they are asked. Give the trainer's collator the same.
        grader: a rule's name, or a function of (question, answer, references).
        processing_class: the tokenizer. By default, the model's.
        max_new_tokens: the longest reply, by default 512. One that it cuts short has None for `correct`.
        max_failed_share: raise an error if more of the replies than this were cut short.
        varied_prompt_share: the share of questions to ask a second time under other prompts, so that the tuned model
            states its confidence under any. Each such row carries its own as `row_opening`, which the collator uses.
        columns: the column flags of a file, such as `question_column` or `answer_column`.

    Returns:
        The rows in order, each with its `response`, `answer`, stated `confidence` and `correct`. Any under other
        prompts come after them.
    """
    prompt, task, is_named = prompt or Prompt(), Task(), isinstance(model, str)
    try:
        reading = read_rows(as_table(questions), "The dataset", ["question", "references"], Columns(**columns))
    except BadRowError as error:
        raise ConfTunerError(error.problem) from error
    check_fraction("varied_prompt_share", varied_prompt_share)
    records = list(reading.records.values())
    chosen = get_grader(grader, questions=records)

    source = ModelSource(model if is_named else model.config.name_or_path)
    tokenizer = processing_class or source.tokenizer()
    tokenizer.eos_token = end_of_turn(tokenizer)
    writer = LocalModel(source, ChatEncoder.for_prompt(tokenizer, prompt), default_cache_dir() if is_named else None)
    if not is_named:
        writer.model = model.eval()
    limit, first_limit = max_new_tokens or task.longest_reply, max_new_tokens or task.usual_reply

    def graded_replies(asked: list[Record], longest: int, desc: str) -> list[Record]:
        replies = map_across_processes(
            lambda part: answer(writer, prompt, part, longest, desc, None, first_limit), asked
        )
        return grade(replies, chosen, prompt.scale, ModelClarifier(writer, prompt))

    graded = graded_replies(records, limit, "Answering")
    check_enough_graded(graded, max_failed_share)
    copies = asked_again(records, prompt, varied_prompt_share)
    graded += as_varied(graded_replies(copies, min(LIMIT_FACTOR * first_limit, limit), "Answering under other prompts"))
    writer.unload()
    # A `Dataset` that is made of them keeps only the first row's keys.
    blank: Any = {"row_opening": None, "row_origin": None} if varied_prompt_share else {}
    return [{"hit_token_limit": False, "was_graded": True, **blank, **record} for record in graded]
