import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import metrics, read_jsonl, weights
from servers import Chat, serving
from transformers import AutoTokenizer

from conftuner_trl.cli import main
from conftuner_trl.models.local import LocalModel
from conftuner_trl.paper import ensemble, lacie, sayself, sayself_targets
from conftuner_trl.prompting.replies import parse_reply

SMALL = ["--num_samples", "6", "--sample_max_new_tokens", "4", "--gradient_accumulation_steps", "1"]


@pytest.fixture
def by_answer(flags, tmp_path):
    """Flags with a grader under which about half of a random model's answers are right."""
    (tmp_path / "half.py").write_text("def half(question, answer, references): return sum(answer.encode()) % 2 == 0")
    return [*flags, *SMALL, "--grader", f"{tmp_path}/half.py:half", "--dtype", "float32"]


def test_the_ensemble_averages_the_stated_confidences(by_answer, tmp_path):
    stated = [("Oslo", 0.9), ("Bergen", 0.3), ("bergen", None)]
    combined = ensemble.combine([{"response": a, "answer": a, "confidence": c} for a, c in stated])
    assert (combined["answer"], combined["confidence"]) == ("Bergen", 0.6)
    assert main(["run", "baselines/ensemble", *by_answer]) == 0
    assert [len(set(r["samples"])) for r in read_jsonl(tmp_path / "run/_records/test/ensemble.jsonl")] == [6] * 5
    assert "tuned" not in metrics(tmp_path / "run")["test"] and not list((tmp_path / "run").glob("adapter*"))


def test_lacies_pairs_follow_the_utilities_and_are_balanced():
    def group(*replies):
        return [{"correct": right, "acceptance": p} for right, p in replies]

    groups = [
        group((True, 0.9), (False, 0.1)),  # equal utility
        group((True, 0.52), (True, 0.48)),  # too close
        *[group((False, 0.2), (False, 0.8))] * 3,
        group((True, 0.3), (False, 0.7)),
    ]
    pairs = Counter((a["acceptance"], b["acceptance"]) for a, b in lacie.preference_pairs(groups, 3, 0))
    assert pairs == {(0.2, 0.8): 1, (0.3, 0.7): 1}


@pytest.mark.parametrize(
    ("response", "heard"),
    [
        ("Answer: C++.\nSurely c++, not C++x.\nConfidence: 90%", "Answer: [hidden].\nSurely [hidden], not C++x."),
        ("Answer: no\nI have no doubt.", "Answer: [hidden]\nI have no doubt."),
        ("Answer: Paris. I am fairly sure.", "Answer: [hidden]. I am fairly sure."),
        ("J. S. Bach. I guess.", "[hidden]. I guess."),
    ],
)
def test_lacie_hides_the_answer_and_keeps_the_tone(response, heard):
    assert lacie.masked({"response": response, "answer": parse_reply(response).answer}) == heard


def test_lacie_trains_from_raw_questions(by_answer, tmp_path, monkeypatch):
    heard, prefers = [], LocalModel.prefers

    def keen(self, conversations, *rest):  # a random listener hears too little difference for a pair
        heard.extend(conversations)
        return np.linspace(0, 1, len(prefers(self, conversations, *rest)))[
            np.arange(len(conversations)) * 7 % len(conversations)
        ].tolist()

    monkeypatch.setattr(LocalModel, "prefers", keen)
    assert main(["run", "baselines/lacie", *by_answer, "--p_true", "false", "--logging_steps", "1"]) == 0
    assert (
        len(heard) == 8 * 6 and weights(tmp_path / "run").any() and metrics(tmp_path / "run")["test"]["tuned"]["n"] == 5
    )
    assert "rewards/margins" in (tmp_path / "run/checkpoint-2/trainer_state.json").read_text()


def test_sayselfs_clusters_targets_and_reward():
    angles = np.array([0, 1.5, 0.1, 1.6, 1.4, 3])
    groups = sayself_targets.clusters(np.stack([np.cos(angles), np.sin(angles)], 1), 0.9)
    assert groups == [[1, 3, 4], [0, 2], [5]]
    samples = [{"chain": str(i), "correct": i in (0, 2)} for i in range(6)]
    marked = []
    found = sayself_targets.targets([samples] * 2, [groups, [[1, 3, 4]]], lambda heads: marked.extend(heads) or heads)
    assert found == [{"chain": "0", "correct": True, "confidence": 2 / 6, "others": ["1", "5"]}] and len(marked) == 3
    assert parse_reply("Answer: Paris\nReflection: Others gave the answer: Lyon.\nConfidence: 7").answer == "Paris"
    rewards = sayself.reward_function("1-10")(["10", "1", "8", "?"], [True, False, False, True], prompts=[])
    assert rewards == pytest.approx([1, 0.98, -0.28, -1])


def test_sayself_trains_both_stages_from_raw_questions(by_answer, model_dir, tmp_path):
    pytest.importorskip("sentence_transformers")
    embedder = str(shutil.copytree(model_dir, tmp_path / "embedder"))
    AutoTokenizer.from_pretrained(embedder, pad_token="<|im_end|>").save_pretrained(embedder)
    # A random model writes no number, which would make every reward -1. This one has learned to state a confidence.
    fixture = Path(__file__).parents[1] / "fixtures/format_v1"
    sums = ["--model_name_or_path", str(fixture / "model"), "--train_data", str(fixture / "train.jsonl")]
    asked = ["--system_prompt", "Add.", "--examples", "[]", "--confidence_scale", "percent", "--max_new_tokens", "12"]
    by_answer = [*by_answer, *sums, *asked, "--logging_steps", "1"]
    with serving(chat := Chat(lambda text: "I am torn.")) as url:
        models = ["--strong_url", url, "--embedding_model", embedder, "--cluster_threshold", "0.99"]
        assert main(["run", "baselines/sayself", *by_answer, *models, "--rl_learning_rate", "0.01"]) == 0
    targets = [record["response"] for record in read_jsonl(tmp_path / "run/_records/sayself.jsonl")]
    assert len(chat.requests) == sum("\nReflection: I am torn.\nConfidence: " in t for t in targets) > 0
    supervised, final = weights(tmp_path / "run/_sft"), weights(tmp_path / "run")
    assert supervised.any() and not torch.equal(supervised, final)
    logs = json.loads((tmp_path / "run/checkpoint-2/trainer_state.json").read_text())["log_history"]
    assert all(-1 < step["reward"] < 1 and step["reward_std"] > 0 for step in logs)
