"""A copy of recipes/run.py, changed as a user would change it."""

import runpy
from pathlib import Path

import pytest
from conftest import read_jsonl

from conftuner_trl import ConfTunerError, parse_recipe

SCRIPT = Path(__file__).parents[2] / "recipes/run.py"
ADDED = """
from transformers import TrainerCallback

STEPS = []


class Counter(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        STEPS.append(state.global_step)


def my_grader(question, answer, references):
    return {rule}


def train("""


def changed_script(folder, rule):
    """The names of a copy that has a callback, and a grader that returns `rule`."""
    text = SCRIPT.read_text()
    changes = {
        "\ndef train(": ADDED.format(rule=rule),
        "callbacks=[]": "callbacks=[Counter()]",
        "grader=recipe.run.grader": "grader=my_grader",
    }
    for old, new in changes.items():
        assert text.count(old) == 1
        text = text.replace(old, new)
    (folder / "mine.py").write_text(text)
    return runpy.run_path(str(folder / "mine.py"))


def test_a_copy_uses_its_own_grader_and_callback_and_notices_a_changed_grader(flags, tmp_path, capsys):
    script = changed_script(tmp_path, 'references == ["0"]')  # the opposite of the grader that the flags name
    results = script["main"](parse_recipe(["smollm2", *flags]))
    assert script["STEPS"] == [1, 2] and results["test"]["tuned"]["accuracy"] == pytest.approx(3 / 5)
    assert [record["correct"] for record in read_jsonl(tmp_path / "run/_records/train.jsonl")] == [True, False] * 4

    same = changed_script(tmp_path, 'references == ["0"]')
    assert same["main"](parse_recipe(["smollm2", *flags])) == results and not same["STEPS"]
    assert "already holds this run" in capsys.readouterr().out
    with pytest.raises(ConfTunerError, match="a different .*training set"):
        changed_script(tmp_path, 'references == ["1"]')["main"](parse_recipe(["smollm2", *flags]))


@pytest.mark.parametrize(
    "rule",
    ["answer == '{}'", "answer in {{'{}', 'x'}}", "any(word == '{}' for word in references)"],
    ids=["a constant", "a set", "a generator"],
)
def test_a_change_anywhere_in_a_grader_changes_the_runs_fingerprint(rule, flags, tmp_path):
    def fingerprints(word):
        script = changed_script(tmp_path, rule.format(word))
        return script["Run"](parse_recipe(["smollm2", *flags]), grader=script["my_grader"]).fingerprints()

    assert fingerprints("0") == fingerprints("0") != fingerprints("1")
