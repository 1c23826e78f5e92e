"""A run on a simulated accelerator: what it keeps there, and how often it waits for it."""

import pytest
import torch
import transfers
from conftest import weights
from simulated_device import DEVICE, Simulated, runs_on

from conftuner_trl.cli import main
from conftuner_trl.engine.transfers import to_host


def test_the_simulation_refuses_what_the_device_would():
    with Simulated(has_float64=False):
        there = torch.ones(2, device=DEVICE)
        assert (there * 2).device == DEVICE and there.cpu().double().sum() == 2
        for fault, message in [
            (there.double, "float64"),
            (lambda: there + torch.ones(2), "mixes"),
            (there.numpy, "NumPy"),
        ]:
            with pytest.raises((AssertionError, TypeError), match=message):
                fault()


@pytest.mark.parametrize("options", [["smollm2"], ["rater"], ["rater", "--fast_paths", "false"]], ids=" ".join)
def test_a_run_keeps_float64_and_the_cpus_tensors_off_the_device(options, flags, tmp_path):
    with runs_on(simulated := Simulated(has_float64=False)):
        assert main(["run", *options, *flags]) == 0
    assert simulated.operations > 1000 and weights(tmp_path / "run").any()


def test_each_way_of_reading_the_device_is_a_wait_and_many_tensors_take_one():
    with transfers.Counting() as counting:
        there = torch.arange(6, device=DEVICE)
        reads = there.tolist, there.cpu, there.nonzero, lambda: bool(there[0]), lambda: there[there > 2]
        mixed = there.view(2, 3).T, there[:3] > 1, there[:0], there.bfloat16()[1], torch.ones(2)
        for read in (*reads, lambda: to_host(*mixed)):
            read()
        assert counting.by_stage["other"]["library_waits"] == 5 and counting.by_stage["other"]["waits"] == 1
        assert all(a.equal(b.cpu()) and a.dtype == b.dtype for a, b in zip(to_host(*mixed), mixed, strict=True))
        torch.ones(3, 88, device=DEVICE).cpu()
    assert counting.by_stage["other"]["state_bytes"] == 3 * 88 * 4


@pytest.mark.slow
def test_no_state_crosses_and_no_count_grows_with_the_batch():
    flags = ["--max_steps=2", "--max_new_tokens=12", "--varied_prompt_share=0"]
    small, large = (
        transfers.count(rows, 4, [*flags, f"--per_device_train_batch_size={rows // 2}"]) for rows in (8, 32)
    )
    assert large["waits_per_training_step"] <= 3 and large["waits_per_teacher_row"] <= 0.25
    assert large["waits_per_decoding_step"] <= 0.25 and small["state_bytes"] == large["state_bytes"] == 0
    for key in ("waits_per_training_step", "uploads_per_training_step", "waits_per_teacher_row"):
        assert large[key] <= small[key]
