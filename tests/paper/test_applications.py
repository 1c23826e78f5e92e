"""The paper's uses of a tuned model: implicit confidence, self-correction, the cascade, and the tables."""

import json
import random
import shutil
from itertools import permutations

import numpy as np
import pytest
from conftest import make_flags, metrics, read_jsonl
from servers import Chat, completion, serving

from conftuner_trl import Roles, ask_cascade
from conftuner_trl.cli import main
from conftuner_trl.hub import confident_model as ask
from conftuner_trl.models.chat import Completion
from conftuner_trl.models.local import LocalModel
from conftuner_trl.paper.agreement import by_answer
from conftuner_trl.paper.routing import accuracy_curve, least_confident
from conftuner_trl.prompting.replies import parse_reply
from conftuner_trl.run.evaluator import Evaluator


@pytest.fixture(scope="module")
def run(model_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    assert main(["run", "smollm2", *make_flags(model_dir, folder), "--cache_dir", str(folder / "cache")]) == 0
    return folder / "run"


def stating(*pairs):
    return [f"Answer: {answer}\nConfidence: {confidence}%" for answer, confidence in pairs]


def test_a_black_box_has_nothing_to_revise(run, capsys):
    assert main(["self-correct", str(run), "--black_box"]) == 1 and "only rates replies" in capsys.readouterr().err


def test_implicit_confidence_is_rated_from_the_prose_alone(run, scripted, tmp_path):
    data = scripted(["Answer: yes\nSurely.", "Answer: no\nMaybe.\nConfidence: 95%", "Answer: no\nHm.", "Answer: yes"])
    chat = Chat(lambda text: "90" if "Surely" in text else "pass" if "Hm." in text else "30")
    with serving(chat) as url:
        assert (
            main(["evaluate", str(run), *data, "--implicit_confidence", "--judge_model", "j", "--judge_url", url]) == 0
        )
    assert [r["confidence"] for r in read_jsonl(tmp_path / "out/_records/new/tuned.jsonl")] == [0.9, 0.3, None, 0.3]
    assert "95" not in str(chat.requests) and metrics(tmp_path / "out")["new"]["tuned"]["failures"] == {"unreadable": 1}


def test_self_correction_revises_only_unsure_answers(run, scripted, tmp_path):
    first = stating(("no", 10), ("yes", 49), ("no", 50), ("no", 20))
    data = scripted(first, stating(("yes", 60), ("no", 60), ("yes", 60), ("yes", 60)))
    assert main(["self-correct", str(run), *data, "--self_correction", "revise"]) == 0
    found = json.loads((tmp_path / "out/self_correction.json").read_text())["new"]
    assert [found[key] for key in ("revised", "fixed", "broken", "accuracy_before", "accuracy_after")] == [
        3,
        2,
        1,
        0.25,
        0.5,
    ]
    records = read_jsonl(tmp_path / "out/new.revised.jsonl")
    assert [(r["answer"], r.get("first_answer")) for r in records] == [
        ("yes", "no"),
        ("no", "yes"),
        ("no", None),
        ("yes", "no"),
    ]


def test_a_vote_samples_until_an_answer_is_sure_enough(run, scripted, tmp_path, monkeypatch, tokenizer, capsys):
    # Each question's greedy answer, and then its samples.
    replies = [
        stating(("no", 90)),
        stating(("no", 10), ("yes", 30), ("Yes.", 30)),
        stating(("no", 10), ("no", 10), ("yes", 35), ("no", 10)),
        stating(("yes", 20), ("no", 80)),
    ]

    def chat(self, conversations, limit, desc, sampling):
        texts = [replies[int(turns[-1]["content"][-2])][sampling.seed if sampling else 0] for turns in conversations]
        return [Completion(text, None, tokenizer.encode(text), [-1.0] * 99) for text in texts]

    data = scripted(())
    monkeypatch.setattr(LocalModel, "chat", chat)
    shutil.copytree(run, stated := tmp_path / "stated", ignore=shutil.ignore_patterns("calibration.json"))
    assert main(["self-correct", str(stated), *data, "--max_answers", "4"]) == 0
    found = json.loads((tmp_path / "out/self_correction.json").read_text())["new"]
    assert [found[key] for key in ("threshold", "revised", "fixed", "broken", "accuracy_after")] == [0.4, 3, 2, 1, 0.5]
    assert found["tokens_after"] == sum(len(tokenizer.encode(text)) for own in replies for text in own)
    assert found["auroc_within_question"] == pytest.approx(5 / 6)
    assert [len(r.get("votes", ())) for r in read_jsonl(tmp_path / "out/new.revised.jsonl")] == [0, 3, 4, 2]
    capsys.readouterr()
    assert main(["ask", str(stated), "Is it 1?", "--vote", "--json"]) == 0
    assert json.loads(capsys.readouterr().out).items() >= {"answer": "yes", "answers": ["no", "yes", "Yes."]}.items()


@pytest.mark.parametrize(
    ("question", "alike", "other"),
    [
        ("What is 6 * 7?", ["42", "6 * 7 = 42.", "So it is \\boxed{42}", "Answer: 42.0 in all"], "6 * 7 = 48"),
        ("Which?\nA. Neon\nB. Zinc", ["B", "B. Zinc", "It is zinc."], "A"),
        ("What is the capital of Peru?", ["Lima", "The capital of Peru is Lima."], "The capital of Peru is Cusco."),
        ("Who won the 1998 Cup?", ["France.", "France won the 1998 Cup."], "Brazil won the 1998 Cup."),
        ("Is 7 greater than 5?", ["Yes", "Yes, 7 is greater than 5."], "No, 7 is not greater than 5."),
        ("Which is bigger, Venus or Mars?", ["Venus is bigger than Mars."], "Mars is bigger than Venus."),
        ("Which mission landed first, in 1969?", ["Apollo 11", "It was Apollo 11."], "Gemini 11"),
        ("When did act 12 pass?", ["3 June 1990", "June 3, 1990"], "3 May 1990"),
        ("Who won in 1990?", ["Mozart", "Wolfgang Mozart"], "Leopold Mozart"),
        ("Where do they cross?", ["(3, 5)", "Answer: $(3,5)$"], "(5, 3)"),
        ("Ann has 4 and gives away 2. How many are left?", ["2", "She has 4 - 2 = 2."], "4"),
    ],
)
def test_replies_agree_by_their_answer_and_not_their_wording(question, alike, other):
    records = [{"question": question, "response": text, "answer": parse_reply(text).answer} for text in (*alike, other)]
    assert by_answer(records) == [records[:-1], records[-1:]]


def test_a_cascade_sends_only_its_budget_and_survives_a_failed_call(run, scripted, tmp_path):
    data = scripted(stating(("no", 10), ("yes", 90), ("no", 20), ("yes", 80)))
    with serving(chat := Chat(lambda text: (500, {}) if "2" in text else "Answer: yes")) as url:
        command = ["cascade", str(run), *data, "--strong_model", "s", "--strong_url", url, "--endpoint_retries", "0"]
        assert main([*command, "--budget", "0.5", "--route_by", "confidence"]) == 0
        assert sorted(request["messages"][-1]["content"] for request in chat.requests) == ["Is it 0?", "Is it 2?"]
        found = json.loads((tmp_path / "out/cascade.json").read_text())["new"]
        assert [found[key] for key in ("routed", "failed", "fixed", "broken", "accuracy_after")] == [1, 1, 1, 0, 0.75]
        chat.reply = lambda text: "Answer: yes"
        assert main(command) == 0
    curves = json.loads((tmp_path / "out/cascade.json").read_text())["new"]["accuracy"]
    assert list(curves) == ["tuned", "base", "logprob", "calibrated", "random"]
    assert (curves["tuned"][::5], curves["random"][::5]) == ([0.5, 1, 1], [0.5, 0.75, 1])
    assert (tmp_path / "out/new.cascade.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("is_calibrated", "sent"), [(True, "Is it 3?"), (False, "Is it 0?")])
def test_a_cascade_routes_by_calibrated_if_the_adapter_has_it(
    run, scripted, monkeypatch, tmp_path, is_calibrated, sent
):
    data, own_answers = scripted(stating(("no", 10), ("yes", 20), ("no", 80), ("yes", 90))), Evaluator.own_answers
    folder = shutil.copytree(run, tmp_path / "copy")
    if is_calibrated:
        monkeypatch.setattr(
            Evaluator, "own_answers", lambda *a: [r | {"calibrated": 1 - r["confidence"]} for r in own_answers(*a)]
        )
    else:
        (folder / "calibration.json").unlink()
    with serving(chat := Chat(lambda text: "Answer: yes")) as url:
        command = ["cascade", str(folder), *data, "--strong_model", "s", "--strong_url", url, "--budget", "0.25"]
        assert main(command) == 0
        assert [request["messages"][-1]["content"] for request in chat.requests] == [sent]
        assert main([*command, "--route_by", "calibrated"]) == (0 if is_calibrated else 1)


def test_a_cascade_on_another_scale_routes_by_the_stated_confidence(run, scripted):
    data = scripted([f"Answer: no\nConfidence: {word}" for word in ("high", "high", "low", "medium")])
    with serving(chat := Chat(lambda text: "Answer: yes")) as url:
        strong = ["--strong_model", "s", "--strong_url", url, "--budget", "0.25"]
        command = ["cascade", str(run), *data, *strong, "--confidence_scale", "words"]
        assert main(command) == 0
        assert main([*command, "--route_by", "calibrated"]) == 1
    assert [request["messages"][-1]["content"] for request in chat.requests] == ["Is it 2?"]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--threshold", "0.3"], ("Paris", "strong")),
        (["--threshold", "0.2"], ("Lyon", "small")),
        (["--threshold", "0.5", "--route_by", "confidence"], ("Paris", "strong")),
        (["--threshold", "0.4", "--route_by", "confidence"], ("Lyon", "small")),
    ],
)
def test_a_live_question_is_routed_as_a_set_is(run, monkeypatch, capsys, flags, expected):
    monkeypatch.setattr(ask.ConfidentModel, "ask", lambda *_: ask.Answer("Lyon", 0.4, False, "", calibrated=0.2))
    with serving(Chat(lambda text: "Answer: Paris")) as url:
        strong = ["--strong_model", "s", "--strong_url", url]
        assert main(["cascade", str(run), "--question", "Where?", *flags, *strong]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert (printed["answer"], printed["answered_by"]) == expected
    assert (printed["confidence"], printed["calibrated"]) == (0.4, 0.2)


def test_a_cascade_answers_despite_a_saved_threshold_and_takes_a_tool_call_as_a_reply(run, monkeypatch):
    small = ask.ConfidentModel(run, threshold=0.9)
    monkeypatch.setattr(small, "ask", lambda _: ask.Answer(None, 0.4, True, "Answer: Lyon\nConfidence: 40%", 0.4))
    call = {"id": "c", "type": "function", "function": {"name": "look", "arguments": '{"up": 1}'}}
    with serving(Chat(lambda _: completion(None, "tool_calls", tool_calls=[call]))) as url:
        strong = Roles(strong_model="s", strong_url=url).open("strong")
        answers = [ask_cascade(small, strong, "Where?", threshold).answer for threshold in (0.3, 0.5)]
    assert answers == ["Lyon", '{"name": "look", "arguments": {"up": 1}}']


@pytest.mark.parametrize("seed", range(5))
def test_the_curve_is_the_mean_over_every_order_of_ties(seed):
    rng = random.Random(seed)
    small = [{"confidence": rng.choice([None, 0.2, 0.9]), "correct": rng.random() < 0.4} for _ in range(5)]
    strong = [{"correct": rng.choice([True, True, False, None])} for _ in small]
    for step in range(0, 11, 2):
        accuracies = []
        for order in permutations(range(5)):
            sent = {order[i] for i in least_confident([small[i] for i in order], step / 10, None)}
            final = [strong[i] if i in sent and strong[i]["correct"] is not None else small[i] for i in range(5)]
            accuracies.append(np.mean([record["correct"] for record in final]))
        assert accuracy_curve(small, strong)[step] == pytest.approx(np.mean(accuracies))


def test_tables_put_the_published_figures_beside_the_same_model_only(run, tmp_path, capsys):
    assert main(["evaluate", str(run), "--confidence_scale", "words", "--output_dir", str(tmp_path / "words")]) == 0
    llama = shutil.copytree(run, tmp_path / "llama")
    manifest = json.loads((llama / "run.json").read_text())
    manifest["resolved_recipe"]["model_name_or_path"] = "meta-llama/Llama-3.1-8B-Instruct"
    (llama / "run.json").write_text(json.dumps(manifest | {"tasks": {"test": "gsm8k"}}))
    scores = {"n": 5, "unparsed": 0, "ungraded": 2, "accuracy": 1 / 3, "ece": 0.25, "auroc": 0.75}
    (llama / "metrics.json").write_text(json.dumps({"test": {"base": scores, "tuned": scores}}))
    assert main(["tables", str(run), str(llama), str(tmp_path / "words"), "--output", str(tmp_path / "t")]) == 0
    text, tables = (tmp_path / "t.md").read_text(), json.loads((tmp_path / "t.json").read_text())
    assert all(part in text for part in ("0.250 (0.128)", "0.750 (0.503)", "High, medium or low", "Time and samples"))
    assert "0.333 of 5, 2 ungraded |" in text
    assert text.count("(0.") == 4 and len(tables["results"]) == 6
    assert [(row["training_questions"], row["training_samples_each"]) for row in tables["costs"]] == [(8, 1)] * 2
    assert main(["tables", str(tmp_path / "words"), "--output", str(tmp_path / "t")]) == 0
    assert json.loads((tmp_path / "t.json").read_text())["costs"] == tables["costs"][:1]  # those of the run evaluated
    assert main(["tables", str(tmp_path), "--output", "t"]) == 1 and "not a finished run" in capsys.readouterr().err
