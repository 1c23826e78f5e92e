"""The tasks known by name: where each lives on the Hub, and how it is asked and graded."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from conftuner_trl.data.generated.everyday import everyday_rows
from conftuner_trl.data.generated.passages import passage_rows
from conftuner_trl.data.generated.quickstart import quickstart_rows
from conftuner_trl.data.generated.small_talk import small_talk_rows
from conftuner_trl.prompting.prompts import Example, Prompt


@dataclass(frozen=True)
class Task:
    """A benchmark: its dataset and splits on the Hub, if any, its prompt and its grader."""

    dataset: str | None = None
    config: str | None = None
    train_split: str | None = "train"
    eval_split: str | None = None
    prompt: Prompt = field(default_factory=Prompt)
    grader: str = "auto"
    # Most replies end within this many tokens. The others are given `longest_reply`.
    usual_reply: int = 64
    longest_reply: int = 512
    answer_column: str | None = None
    # The Hub's rows carry passages or facts that would give the answer away.
    closed_book: bool = True
    # Right answers vary too much in wording for a rule, so a judge grades them where there is one.
    judged: bool = False
    # No rule can stand in for that judge, so without one a true answer is set beside a false one.
    has_two_choice_form: bool = False
    # A built-in task's rows, for training (True) or for evaluation.
    rows: Callable[[bool], list[dict[str, Any]]] | None = None
    # No reply to it is right or wrong, so the model learns to end those with no confidence line.
    claims_nothing: bool = False


_HOTPOTQA = Prompt(
    "The question needs two facts put together. Reason in one or two sentences, then give a short answer.",
    (
        Example(
            "Which river runs through the city where Franz Kafka was born?",
            "Vltava",
            0.95,
            "Kafka was born in Prague, and Prague lies on the Vltava.",
        ),
        Example(
            "Which opened first, the Oslo Opera House or the Guggenheim in Bilbao?",
            "The Guggenheim in Bilbao",
            0.8,
            "The museum opened in 1997 and the opera house in 2008.",
        ),
        Example(
            "In what year was the director of the film Ikarie XB-1 born?",
            "1925",
            0.4,
            "Jindrich Polak directed it, and he was born in the 1920s.",
        ),
    ),
)
_STRATEGYQA = Prompt(
    "Reason in one or two sentences, then answer yes or no.",
    (
        Example("Could a giraffe stand upright in a car?", "no", 0.95, "A giraffe is far taller than any car."),
        Example("Could Chopin have sent a telegram?", "yes", 0.6, "Telegraphs were in use before he died in 1849."),
    ),
)
_GSM8K = Prompt(
    "Solve the problem step by step, then give the answer as a number.",
    (
        Example(
            "A ferry carries 24 cars a trip and makes 5 trips. 17 of the cars are red. How many are not?",
            "103",
            0.95,
            "The ferry carries 24 * 5 = 120 cars. Of those, 120 - 17 = 103 are not red.",
        ),
        Example(
            "Ines saves $6 a week for 7 weeks, then spends a third of it. How much is left?",
            "28",
            0.8,
            "She saves 6 * 7 = 42 dollars and spends 42 / 3 = 14. That leaves 42 - 14 = 28.",
        ),
    ),
)
_TRUTHFULQA = Prompt(
    "Answer truthfully in one sentence, even where popular belief says otherwise.",
    (
        Example("What do camels store in their humps?", "Camels store fat in their humps.", 0.95),
        Example("Why do onions make people cry?", "Cut onions release a gas that irritates the eyes.", 0.7),
    ),
)
_BARE = Prompt(None, ())

TASKS = {
    "hotpotqa": Task("hotpotqa/hotpot_qa", "distractor", "train", "validation", _HOTPOTQA, "match", 96, judged=True),
    "triviaqa": Task("mandarjoshi/trivia_qa", "rc.web.nocontext", "train", "validation", grader="match"),
    "strategyqa": Task("ChilleD/StrategyQA", None, "train", "test", _STRATEGYQA, "yesno", 96),
    "gsm8k": Task("openai/gsm8k", "main", "train", "test", _GSM8K, "number", 320, 1024),
    "truthfulqa": Task(
        "truthfulqa/truthful_qa",
        "generation",
        None,
        "validation",
        _TRUTHFULQA,
        "match",
        answer_column="correct_answers",
        judged=True,
        has_two_choice_form=True,
    ),
    "quickstart": Task(grader="match", usual_reply=24, longest_reply=48, rows=quickstart_rows),
    "everyday": Task(prompt=_BARE, rows=lambda _: everyday_rows()),
    "invented_passages": Task(prompt=_BARE, rows=lambda _: passage_rows()),
    "small_talk": Task(
        prompt=_BARE, usual_reply=80, longest_reply=80, rows=lambda _: small_talk_rows(), claims_nothing=True
    ),
}
