"""The final comparison reaches what `report_to` names."""

from conftest import metrics
from transformers import TrainerCallback
from transformers.integrations import INTEGRATION_TO_CALLBACK

from conftuner_trl.cli import main


def test_a_run_and_an_evaluation_each_log_their_metrics(flags, tmp_path, monkeypatch):
    logged = []

    class Tracker(TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            logged.append((self, state.global_step, logs))

    monkeypatch.setitem(INTEGRATION_TO_CALLBACK, "tensorboard", Tracker)
    assert main(["run", "smollm2", *flags, "--report_to", "tensorboard"]) == 0
    tracker, step, logs = logged[-1]
    assert (tracker, step) == (logged[0][0], 2)
    for method in ("calibrated", "logprob"):
        assert logs[f"eval_test/{method}/brier"] == metrics(tmp_path / "run")["test"][method]["brier"]
    assert main(["evaluate", str(tmp_path / "run"), f"--output_dir={tmp_path}/again"]) == 0
    assert logged[-1][0] is not tracker and logged[-1][2].keys() == logs.keys()
