"""A verifier that learns from a log with no labels."""

import json
import random

import numpy as np
import pytest
from conftest import metrics, write_jsonl

from conftuner_trl import ConfidentModel, CorrectnessCollator, OwnPrompt
from conftuner_trl.cli import main
from conftuner_trl.hub.run_files import own_files
from conftuner_trl.traffic.verifier.calibration import all_right
from conftuner_trl.traffic.verifier.claims import claim_of
from conftuner_trl.traffic.verifier.conflicts import conflicts
from conftuner_trl.traffic.verifier.sentences import sentence_grades, split_sentences
from conftuner_trl.traffic.verifier.source import Source
from conftuner_trl.traffic.verifier.support import has_no_source

ENGLISH = "The shop of {0} is open with {1} lamps."
GERMAN = "Im Laden von {0} brennen {1} Lampen."


def exchange(number, fact=ENGLISH, is_right=True):
    draw = random.Random(number)
    facts = [fact.format("".join(draw.choices("aeiklmnor", k=6)).title(), draw.randint(10, 999)) for _ in range(5)]
    reply = " ".join(facts[:4:3] if is_right else facts[::4])
    return {"messages": [{"role": "user", "content": f"{' '.join(facts[:4])} So?"}], "response": reply}


def log(numbers, **options):
    return [exchange(number, **options) | {"row_group": str(number), "correct": None} for number in numbers]


@pytest.mark.parametrize("fact", [ENGLISH, GERMAN])
def test_the_teacher_marks_just_the_sentence_that_the_source_lacks(fact, tokenizer):
    records = [exchange(i, fact, is_right=i % 2) for i in range(10)] + [exchange(10) | {"response": " "}]
    collator = CorrectnessCollator(tokenizer, rated_parts="sentences")
    labelled = collator.variant(OwnPrompt()).with_own_labels(records, collator.levels)
    grades = [sentence_grades(row, split_sentences(row["response"])) for row in labelled]
    assert grades == [[True, False], [True, True]] * 5 and {row["row_origin"] for row in labelled} == {"inferred"}


def train(model_dir, folder, rows, *flags):
    data = ["--train_data", write_jsonl(folder / "log.jsonl", rows), "--output_dir", str(folder / "run")]
    return main(["run", "verifier", "--model_name_or_path", model_dir, *data, "--max_steps", "2", *flags])


def test_a_log_with_no_labels_gives_an_unchecked_verifier(model_dir, tmp_path):
    rows = [{"messages": [*r["messages"], {"role": "assistant", "content": r["response"]}]} for r in log(range(40))]
    assert train(model_dir, tmp_path, rows) == 0
    run = tmp_path / "run"
    assert "metrics.json" in own_files(run, {"stage": "started"})  # so a run that was stopped at its end resumes
    assert metrics(run) == {} and not (run / "threshold.json").exists()
    assert all("its scale is unchecked" in (run / name).read_text() for name in ("README.md", "report.html"))
    right, wrong = ConfidentModel(run).predict([exchange(99), exchange(99, is_right=False)])
    assert wrong["sentences"][1]["calibrated"] < right["sentences"][1]["calibrated"]
    between = (right["calibrated"] + wrong["calibrated"]) / 2
    assert [rated["abstained"] for rated in ConfidentModel(run, between).predict([right, wrong])] == [False, True]
    fact = split_sentences(reply := exchange(99)["response"])[0]
    said = [f"According to the notes, t{reply[1 : fact[1] - 1]} [2].", "The source doesn't say who sells bulbs."]
    for rated in ConfidentModel(run).predict([exchange(99) | {"response": text} for text in said]):
        assert rated["calibrated"] > 0.75
    no_claims = [exchange(99) | {"response": text} for text in ("👍", "Sure! I hope this helps.")]
    assert [rated["calibrated"] for rated in ConfidentModel(run).predict(no_claims)] == [0, 0]

    audit = [exchange(i, is_right=i % 2) | {"correct": i % 2} for i in range(100, 140)]
    assert (
        main(["calibrate", str(run), write_jsonl(tmp_path / "a.jsonl", audit), "--output", str(tmp_path / "new")]) == 0
    )
    assert "unchecked" not in (tmp_path / "new/README.md").read_text()


def test_the_labels_of_eval_data_only_score_it(model_dir, tmp_path):
    found = []
    for folder, flip in ((tmp_path / "a", False), (tmp_path / "b", True)):
        test = [exchange(i, is_right=i % 3) | {"correct": bool(i % 3) != flip} for i in range(100, 112)]
        flags = ["--eval_data", write_jsonl(folder / "test.jsonl", test)]
        assert train(model_dir, folder, [exchange(i) for i in range(30)], *flags) == 0
        files = sorted((folder / "run/_records/test").iterdir())
        found.append([[json.loads(line)["confidence"] for line in file.read_text().splitlines()] for file in files])
    assert found[0] == found[1] and len(found[0]) == 5
    assert main(["evaluate", str(folder / "run"), *flags, "--output_dir", str(later := tmp_path / "later")]) == 0
    assert metrics(later)["test"]["overlap"] == metrics(folder / "run")["test"]["overlap"]
    assert "its scale is unchecked" in (later / "report.html").read_text()


def test_replies_with_no_source_have_nothing_to_check_against(model_dir, tmp_path, capsys):
    rows = [{"question": f"Who wrote book {i}?", "response": f"Book {i} is by Eliot."} for i in range(20)]
    assert train(model_dir, tmp_path, rows) == 1 and "nothing to check" in capsys.readouterr().err


def test_a_long_system_message_is_a_source_only_if_the_replies_draw_on_it():
    facts = [ENGLISH.format(f"Ward{letter}", 10 + i) for i, letter in enumerate("abcdefghij")]
    asked = [
        {"messages": [{"role": "system", "content": " ".join(facts)}, {"role": "user", "content": f"And {i}?"}]}
        for i in range(10)
    ]
    assert has_no_source([row | {"response": "That book is by Eliot."} for row in asked], OwnPrompt())
    assert not has_no_source([row | {"response": fact} for row, fact in zip(asked, facts, strict=True)], OwnPrompt())


@pytest.mark.parametrize("thumbs", [[True], [True] * 31, [True, False] * 3])
def test_a_few_thumbs_leave_the_whole_log_to_the_teacher(model_dir, tmp_path, caplog, thumbs):
    rows = [exchange(i) | {"correct": thumbs[i] if i < len(thumbs) else None} for i in range(64)]
    assert train(model_dir, tmp_path, rows) == 0
    assert f"The {len(thumbs)} label(s)" in caplog.text and "labels 64 of its 64" in caplog.text
    assert "its scale is unchecked" in (tmp_path / "run/README.md").read_text()


@pytest.mark.parametrize(
    ("sentence", "expected"),
    [
        ("We close at 21.", [1, 0, 0]),
        ("The shop in Turin has five floors.", [1, 0, 0]),
        ("The shop in Milan has 3 floors.", [0, 1, 0]),
        ("We don't close at 17.", [0, 0, 1]),
        ("Dogs are allowed inside.", [0, 0, 1]),
        ("We close at 17:00 [2].", [0, 0, 0]),
        ("4. It has three floors, and 1200 lamps.", [0, 0, 0]),
        ("No dogs are allowed inside.", [0, 0, 0]),
        ("It doesn't say if the shop in Turin has floors.", [0, 0, 0]),
        ("Greetings from Sam!", [0, 0, 0]),
        ("👍", [0, 0, 0]),
    ],
)
def test_a_conflict_is_one_thing_in_the_place_of_another(sentence, expected):
    source = (
        "We open at 9 and close at 17. The shop in Turin has 3 floors and 1,200 lamps.\nDogs are not allowed inside."
    )
    assert list(map(bool, conflicts(Source(source), claim_of(sentence)))) == expected


@pytest.mark.parametrize(
    ("source", "right", "wrong"),
    [
        (
            "Dogs are not permitted on any beach.\n\nAre dogs permitted on the beach?<|end|>",
            "No, dogs are not permitted on the beach.",
            "Yes, dogs are permitted on the beach.",
        ),
        ("The shop is closed on Sundays.", "No, the shop is closed on Sundays.", "The shop is not closed on Sundays."),
        ("The hotel provides breakfast.", "The text does not provide any details.", "The hotel does not provide it."),
        ("Take 0.5 mg a day.", "Take 0,50 mg a day.", "Take 5 mg a day."),
        ("Take 0.125 mg a day.", "Take 0,125 mg a day.", "Take 125 mg a day."),
        ("It costs $12.50 each.", "It costs $12.5 each.", "It costs $1,250 each."),
        ("It has 3 rooms.", "It has three rooms.", "It has 0 rooms."),
        ("We open at 09:30 daily.", "We open at 9.30 daily.", "We open at 9:00 daily."),
        ("Hours: 9:0-17:30.", "Its hours are 9 to 5:30 pm.", "Its hours are 9 to 6:30 pm."),
        ("Lunch is at 2 pm.", "Lunch is at 14:00.", "Lunch is at 15:00."),
        ("The cafe is in Fresno, CA.", "The cafe is in California.", "The cafe is in Nevada."),
        ("Harlow Shoes takes returns.", "Harlow takes returns.", "Denby Shoes takes returns."),
        ("The ferry takes cars.", "The ferry takes cars, not lorries.", "The ferry doesn't take cars."),
        ("Don't let the soil dry out.", "Avoid letting the soil dry out.", "Let the soil dry out."),
        ("4 Serve it with rice.", "Step 7: Serve it with rice.", "Serve it with 7 kinds of rice."),
        ("The fee is 20 euros. We close at 17:00.", "We close at 5 pm.", "The fee is 5 euros."),
        ("We open at 17.30.", "We open at 5:30 pm.", "We open at 5:30 am."),
        ("The office is in Paris. We open at 9 AM.", "The office is in Paris.", "The office is in Amsterdam."),
        ("We work Mon-Fri in Bonn.", "We work Monday to Friday in Bonn.", "We work Mon-Fri in Monaco."),
        ("You can return it without a receipt.", "You can return it with no receipt.", "You cannot return it."),
        ("The pool is closed on Monday.", "The pool is not open on Monday.", "The pool is not closed on Monday."),
        ("O museu fica em Lisboa.", "O museu fica no centro de Lisboa.", "O museu fica em Braga."),
    ],
)
def test_only_the_wrong_one_of_two_like_sentences_conflicts(source, right, wrong):
    assert [any(conflicts(Source(source), claim_of(text))) for text in (right, wrong)] == [False, True]


def test_a_long_reply_of_sure_sentences_stays_sure():
    assert all_right(np.full(12, 0.97), np.zeros(12, int), 1, norm=2) > 0.89
    assert all_right(np.array([0.97, 0.3]), np.zeros(2, int), 1, norm=2) < 0.3
