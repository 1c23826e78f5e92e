"""A verifier: trained on another model's replies, it rates each sentence."""

import json
import random
import re
import shutil

import pytest
from conftest import metrics, read_jsonl, write_jsonl

from conftuner_trl import ConfidentModel, ConfTunerError, mark_doubtful
from conftuner_trl.cli import main

# A random model carries little from one token to the next, so the sentences differ in their last.
RIGHT, WRONG = "It is sugar.", "It is opera!"


def logged(number, reply):
    # The source has both words, so counting the new ones can't tell.
    turns = [{"role": "user", "content": f"Zebra {number}: is it sugar? It is opera. It is sugar. It"}]
    return [*turns, {"role": "assistant", "content": reply}]


def log(numbers, with_spans=lambda number: True):
    rows = []
    for number in numbers:
        rng = random.Random(number)
        reply = rng.choice([" ", "\n"]).join(rng.choices([RIGHT, WRONG], [4, 1], k=rng.randint(2, 4)))
        spans = [[found.start(), found.end()] for found in re.finditer("opera", reply)]
        rows.append({"messages": logged(number, reply), "correct": not spans, "model": f"m{number % 2}"})
        rows[-1] |= {"wrong_spans": spans} if with_spans(number) else {}
    return rows


def train(model_dir, folder, with_spans):
    data = ["--train_data", write_jsonl(folder / "train.jsonl", log(range(120), with_spans))]
    data += ["--eval_data", write_jsonl(folder / "test.jsonl", log(range(200, 250)))]
    places = ["--output_dir", str(folder / "run"), "--cache_dir", str(folder / "cache")]
    sizes = ["--min_train_steps", "60", "--learning_rate", "0.02"]
    assert main(["run", "verifier", "--model_name_or_path", model_dir, *data, *places, *sizes]) == 0
    return folder / "run"


@pytest.fixture(scope="module")
def run(model_dir, tmp_path_factory):
    return train(model_dir, tmp_path_factory.mktemp("verifier"), lambda number: number % 2)


def test_a_log_with_some_spans_trains_a_verifier_beside_its_rivals(run):
    found = metrics(run)["test"]
    names = ("tuned", "calibrated", "constant", "overlap", "tfidf")
    assert set(found) == {name + suffix for name in names for suffix in ("", "_sentences")}
    assert min(found[name]["auroc"] for name in ("tuned_sentences", "calibrated_sentences", "calibrated")) > 0.85
    assert found["calibrated"]["auroc_within_writer"] > 0.85 and len({found[f"{n}_sentences"]["n"] for n in names}) == 1
    for record in read_jsonl(run / "_records/test/tuned.jsonl"):
        assert [record["response"][s["start"] : s["end"]] for s in record["sentences"]] == [
            RIGHT if s["correct"] else WRONG for s in record["sentences"]
        ]
        for key in ("confidence", "calibrated"):
            assert record[key] <= min(sentence[key] for sentence in record["sentences"])
    page = (run / "report.html").read_text()
    # A bag of words is perfect here, and the verdict must say so.
    assert "Verdict on calibrated" in page and "no better than counting words" in page and "go to a person" in page
    assert "120 labelled replies" in page and re.search(r'class="doubtful wrong"[^>]*>It is opera', page)


def test_the_replies_labels_alone_find_the_wrong_sentence(model_dir, tmp_path):
    assert metrics(train(model_dir, tmp_path, lambda _: False))["test"]["calibrated_sentences"]["auroc"] > 0.8


def test_python_and_the_command_mark_the_doubtful_sentence(run, capsys):
    model, reply = ConfidentModel(run), f"{RIGHT}  {WRONG}\n"
    rating = model.rate(logged(7, reply))
    assert re.fullmatch(r"It is sugar\.  \[\[It is opera!\|\d+%]]\n", marked := mark_doubtful(reply, rating))
    assert main(["ask", str(run), logged(7, "")[0]["content"], "--response", reply]) == 0
    assert capsys.readouterr().out.startswith(marked)
    assert model.rate(logged(7, " ")) == {"confidence": 0, "calibrated": 0, "abstained": True, "sentences": []}
    with pytest.raises(ConfTunerError, match="another model's replies"):
        model.ask("Is it?")


def test_no_word_of_the_log_is_saved_and_the_writers_name_is_no_input(run):
    saved = b"".join(path.read_bytes() for path in run.iterdir() if path.is_file() and path.suffix != ".html")
    assert b"zebra" not in saved.lower()
    first, second = ConfidentModel(run).predict([log([5])[0] | {"model": name} for name in "ab"])
    assert first["sentences"] == second["sentences"]


def test_it_merges_and_takes_a_new_calibration(run, tmp_path, capsys):
    assert main(["export", str(run), "--output", str(tmp_path / "merged"), "--max_samples", "5"]) == 0
    assert json.loads((tmp_path / "merged/export.json").read_text())["mean_shift"] < 0.01
    messages = logged(3, f"{WRONG} {RIGHT}")
    ours, merged = (ConfidentModel(folder).rate(messages)["sentences"] for folder in (run, tmp_path / "merged"))
    assert merged == [pytest.approx(sentence, abs=1e-3) for sentence in ours]
    file = write_jsonl(tmp_path / "new.jsonl", log(range(300, 360), lambda _: False))
    assert main(["calibrate", str(run), file, "--output", str(tmp_path / "new")]) == 0
    wrong, right = ConfidentModel(tmp_path / "new").rate(messages)["sentences"]
    assert wrong["calibrated"] < 0.5 < right["calibrated"] and "have changed" not in capsys.readouterr().err


def test_evaluate_repeats_the_figures(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy")
    assert main(["evaluate", str(copy)]) == 0 and metrics(tmp_path / "copy-evaluation") == metrics(run)


def test_the_cards_code_rates_each_sentence_as_the_package_does(run):
    card, found = (run / "README.md").read_text(), {}
    exec(re.search(r"```python\n(.*?)```", card, re.S)[1], found)
    rating = ConfidentModel(run).rate([*found["messages"], {"role": "assistant", "content": found["reply"]}])
    assert found["confidences"] == [sentence["confidence"] for sentence in rating["sentences"]]
    assert "This is a verifier" in card and "can't be merged" not in card
