"""Replies in a model's own words: what a rule reads, what it leaves to the model, and how maths is compared."""

import pytest
import torch
from conftest import tiny_model, write_jsonl

from conftuner_trl import CorrectnessCollator, Prompt
from conftuner_trl.grading import get_grader, grade
from conftuner_trl.grading.clarifying import ModelClarifier
from conftuner_trl.models.loading import ModelSource
from conftuner_trl.models.local import LocalModel
from conftuner_trl.prompting.encoding import ChatEncoder
from conftuner_trl.run.experiment import Experiment
from conftuner_trl.run.recipe import parse_recipe

VITAMINS = dict(zip("ABCD", ["vitamin D", "vitamin B", "vitamin A", "vitamin C"], strict=True))
WEEKS = dict(zip("1234", ["4 weeks", "3 weeks", "1 week", "2 weeks"], strict=True))
GENES = dict(zip("ABCD", ["Bb", "BB", "bb", "Bb"], strict=True))
ROCKS = dict(zip("ABCD", ["slate", "chalk", "basalt", "marble"], strict=True))


def graded(response, *references, grader="auto", clarify=None, **columns):
    record = {"question": "?", "response": response, "references": list(references)} | columns
    return grade([record], get_grader(grader), clarify=clarify)[0]


@pytest.mark.parametrize(
    ("options", "reply", "picked"),
    [
        (VITAMINS, "Oranges are rich in vitamin C.", "D"),
        (VITAMINS, "Answer: Vitamin A (retinol)", "C"),
        (VITAMINS, "Carrots give us vitamin A for the eyes.", "C"),
        (VITAMINS, "The answer is vitamin D.", "A"),
        (VITAMINS, "It is vitamin B, not vitamin C.", "B"),
        (VITAMINS, "D. vitamin C", "D"),
        (VITAMINS, "The right option is **C**.", "C"),
        (WEEKS, "It lasts 1 week.", "3"),
        (WEEKS, "Answer: 2 weeks", "4"),
        (WEEKS, "The answer is 3 weeks.", "2"),
        (WEEKS, "Answer: 2", "2"),
        (WEEKS, "Option 4, since a fortnight is 14 days.", "4"),
        (GENES, "bb", "C"),
        (GENES, "The plant must be BB to breed true.", "B"),
        (ROCKS, "A. slate: no\nB. chalk: no\nC. basalt: yes\n\n\\boxed{C}", "C"),
        (ROCKS, "A) slate is layered.\nB) chalk is soft.\n\nSo the answer is B.", "B"),
        (ROCKS, "A) slate is layered.\nB) chalk is soft.\n\n$\\boxed{\\text{B}}$", "B"),
        (ROCKS, "A Hawaiian beach is made of C. Basalt.", "C"),
        (ROCKS, "A lava flow cools into basalt.", "C"),
    ],
)
def test_the_option_that_was_meant(options, reply, picked):
    assert [label for label in options if graded(reply, label, choices=options)["correct"]] == [picked]


def test_either_copy_of_a_repeated_option_is_right():
    assert [graded(reply, "D", choices=GENES)["correct"] for reply in ("A", "D", "Bb", "B")] == [True] * 3 + [False]


@pytest.mark.parametrize(
    ("question", "reply", "result", "other"),
    [
        ("How many 40 cm lengths are in a 2 m plank?", "You can cut 5 lengths of 40 cm from a 2-metre plank.", 5, 2),
        ("Bo had 11 stamps and lost 3.", "11 - 3 = 8\nBo has 8 stamps after losing 3.", 8, 3),
        ("What does it cost?", "It costs **$14** for the 7 of them.", 14, 7),
        ("When did Apollo 11 land?", "It happened in 1969, during Apollo 11.", 1969, 11),
    ],
)
def test_a_number_that_repeats_the_question_is_not_the_result(question, reply, result, other):
    assert [graded(reply, str(number), question=question)["correct"] for number in (result, other)] == [True, False]


@pytest.mark.parametrize("grader", ["auto", "match", "number"])
@pytest.mark.parametrize(
    ("reference", "right", "wrong"),
    [
        ("(2, 7)", "(2,7)", "(7, 2)"),
        ("[0,4)", "$[0, 4)$", "(0,4]"),
        ("1-5i", "1 - 5i", "1+5i"),
        ("5x+4", "4 + 5x", "4x+5"),
        ("x + y = 3", "x+y=3", "x - y = 3"),
        ("y = 2x - 1", "2x-1", "y = x - 2"),
        ("3:4", "3:4", "4:3"),
        (r"\frac{\pi}{3}", "π/3", r"\frac{3}{\pi}"),
        (
            r"\begin{pmatrix} 2 \\ 9 \end{pmatrix}",
            r"\begin{pmatrix}2\\9\end{pmatrix}",
            r"\begin{pmatrix}9\\2\end{pmatrix}",
        ),
    ],
)
def test_maths_is_compared_as_maths(grader, reference, right, wrong):
    for form in ("Answer: {}", "After some work, we find that it is {} in the end.", "So \\boxed{{{}}}"):
        verdicts = [graded(form.format(text), reference, grader=grader)["correct"] for text in (right, wrong)]
        assert verdicts == [True, False], form


@pytest.mark.parametrize(
    "name", ["R2-D2", "U2", "AK-47", "C++", "9/11", "H2O", "1914-1918", "50 Cent", "X-Men", "B-52"]
)
def test_a_name_with_digits_is_no_maths(name):
    assert graded(f"I believe that would be {name}, of course.", name, "another name")["correct"] is True


def test_a_range_is_stated_together_and_in_order():
    replies = ("From 2 to 4 of them.", "It ended 4-2.", "1. red apples\n2. ripe pears\n3. sour plums\n4. figs")
    assert [graded(reply, "2-4")["correct"] for reply in replies] == [True, False, False]


UNCLEAR = [
    ({"response": "Whales breathe air, as all mammals do.", "references": ["yes"]}, " Yes", " No"),
    ({"response": "The 6 crates hold 48 jars.", "references": ["48"]}, " 48.", " 6."),
    ({"response": "It is the soft white one.", "references": ["B"], "choices": ROCKS}, " B. chalk", " A. slate"),
]


@pytest.mark.parametrize(("row", "right", "wrong"), UNCLEAR)
def test_an_unclear_reply_goes_to_the_model_without_its_reference_or_is_left_ungraded(row, right, wrong):
    def verdict(said):
        def clarify(records, candidates):
            assert "references" not in records[0] and {right, wrong} <= set(candidates[0].answers)
            return [said]

        return grade([row], get_grader("auto"), clarify=clarify if said else None)[0]["correct"]

    assert [verdict(said) for said in (right, wrong, None)] == [True, False, None]


@pytest.mark.parametrize("columns", [{"references": ["no"]}, {"references": ["4"]}, {"choices": ROCKS}])
def test_a_reply_that_gives_no_answer_is_wrong(columns):
    for reply in ("I'm sorry, but I don't know.", "I am a language model. I am unable to give legal advice."):
        assert graded(reply, "A", **columns)["correct"] is False


@torch.no_grad()
@pytest.mark.parametrize("fast", [True, False])
def test_the_model_chooses_as_decoding_among_the_endings_would(tokenizer, fast):
    local = LocalModel(ModelSource("unused"), ChatEncoder(tokenizer), fast=fast)
    local.model = tiny_model(tokenizer)
    endings = [local.encoder.text(text) for text in (" 12.", " 125.", " 13.", " 7.", " none")]
    texts = [local.encoder.text(f"What is {'really ' * i}{i} + 1?") for i in range(12)]

    def decoded(text):
        written = []
        while written not in endings:
            valid = [ending[len(written)] for ending in endings if ending[: len(written)] == written]
            written.append(valid[local.model(torch.tensor([text + written])).logits[0, -1, valid].argmax()])
        return endings.index(written)

    expected = list(map(decoded, texts))
    assert local.likeliest([(text, endings) for text in texts]) == expected and len(set(expected)) > 1
    records = grade([row for row, *_ in UNCLEAR], get_grader("auto"), clarify=ModelClarifier(local, Prompt()))
    assert all(record["answer_unclear"] and record["correct"] is not None for record in records)


def test_one_file_is_graded_by_one_rule(model_dir, tokenizer, tmp_path):
    rows = [{"question": f"Where does parcel {i} go?", "answer": ["depot", "old depot"][i % 2]} for i in range(30)]
    flags = ["--model_name_or_path", model_dir, "--train_data", write_jsonl(tmp_path / "rows.jsonl", rows)]
    experiment = Experiment(parse_recipe(["smollm2", *flags]))
    assert [split.auto_rules for split in experiment.train_sets + experiment.eval_sets] == ["24 by label", "6 by label"]

    collator, replies = CorrectnessCollator(tokenizer), [row | {"response": "old depot"} for row in rows]
    for part in (replies[:24], replies[24:]):
        assert [record["correct"] for record in collator.label_all(part)] == [False, True] * (len(part) // 2)


EGGS = "Ida buys 4 trays of 6 eggs and breaks 5. How many are left?"


@pytest.mark.parametrize(
    "reply",
    [
        "Here is the worked answer:\n\n4 × 6 = 24 eggs.\n24 - 5 = 19 eggs.",
        "Answer: Ida begins with 24 eggs. She breaks 5. So 19 remain.",
        "Answer:\nIda begins with 24 eggs.\nShe breaks 5.\nSo 19 remain.",
        "### Final Answer\n19\n\nThat is 24 less 5.",
        "The answer is 19.\n\nIncorrect answer: 24",
        "Ida has 19 eggs.\n\n**Check:** 19 + 5 = 24",
        "Ida has 19 eggs, not 24.",
        "Ida has 19 eggs (24 - 5).",
        "Ida has 19 eggs. That is one way to see it.",
        "Step 1: 24 - 5 = 19\nStep 2: Done.",
        "<answer>19</answer>",
    ],
)
def test_what_stands_around_a_result_is_not_the_result(reply):
    assert [graded(reply, number, question=EGGS)["correct"] for number in ("19", "24", "1")] == [True, False, False]


@pytest.mark.parametrize("reply", ["Ida has 19 eggs. She broke 5.", "19\n\nShe began with 24."])
def test_a_last_sentence_that_may_only_explain_is_left_to_the_model(reply):
    assert graded(reply, "19", question=EGGS)["answer_unclear"]


@pytest.mark.parametrize(
    ("reply", "right", "wrong"),
    [
        (r"\boxed{\{4,7,9\}}", r"\{9,7,4\}", r"\{4,7\}"),
        (r"\boxed{7x}", "7x", "7"),
        (r"\boxed{-i}", "-i", "i"),
        (r"$\boxed{4}$ and $\boxed{9}$", "9, 4", "9"),
        ("The roots are x = 4 and x = 9.", "4, 9", "4, 8"),
        (r"\boxed{8}", "x=8", "x=9"),
        ("Answer: odd", r"\text{odd}", r"\text{even}"),
        ("Answer: x² + 4", "x^2+4", "x^2-4"),
        ("It costs $40k.", "40000", "40"),
        ("The gas is NO2.", "NO2", "N2O"),
        ("No. Wait, actually yes.", "yes", "no"),
    ],
)
def test_an_answer_is_compared_whole(reply, right, wrong):
    assert [graded(reply, reference)["correct"] for reference in (right, wrong)] == [True, False]


def test_working_names_no_option_but_its_result():
    options = dict(zip("ABC", ["3", "6", "9"], strict=True))
    assert [label for label in options if graded("Answer: 3 × 3 = 9", label, choices=options)["correct"]] == ["C"]
