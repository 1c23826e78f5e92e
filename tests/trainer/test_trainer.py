import random

import pytest
import torch
from conftest import rows, tiny_model
from datasets import Dataset, IterableDataset
from peft import LoraConfig, PeftModel
from transformers import AutoModelForCausalLM, TrainerCallback
from trl import SFTTrainer

from conftuner_trl import ConfTunerConfig, ConfTunerError, ConfTunerTrainer, CorrectnessCollator, calibration_metrics
from conftuner_trl.engine import budgets
from conftuner_trl.engine.packing import shared_prefix
from conftuner_trl.rows.origins import made_from, training_records
from conftuner_trl.teacher import probe_init
from conftuner_trl.teacher.estimates import fit_teacher
from conftuner_trl.teacher.probe_fit import Moments
from conftuner_trl.trainer.objective import LossOutput, Objective

PLAIN = {"teacher_weight": 0, "format_weight": 0, "answer_kl_weight": 0}


def make(model, folder, data=None, options=None, **settings):
    args = ConfTunerConfig(str(folder), **{"max_steps": 2, "learning_rate": 1e-2, "save_strategy": "no"} | settings)
    lora = LoraConfig(r=20, target_modules=["v_proj", "o_proj", "down_proj"], task_type="CAUSAL_LM")
    return ConfTunerTrainer(
        model=model, args=args, train_dataset=data or rows(), **{"peft_config": lora} | (options or {})
    )


def adapter(trainer):
    return torch.cat([p.detach().flatten() for name, p in trainer.model.named_parameters() if "lora_B" in name])


def test_the_collator_labels_rows_and_marks_the_confidence(tokenizer):
    batch = CorrectnessCollator(tokenizer)([*rows(3), rows(1)[0] | {"correct": "FALSE"}])
    assert batch["correct"].tolist() == [1, 0, 1, 0]
    for tokens, position in zip(batch["input_ids"], batch["confidence_position"], strict=True):
        text = tokenizer.decode(tokens[: position + 1])
        assert text.endswith("\nConfidence: ") and "90%" not in text
    always = CorrectnessCollator(tokenizer, grader=lambda question, answer, references: True)
    assert always(rows(2))["correct"].tolist() == [1, 1]


@pytest.mark.parametrize("settings", [{}, PLAIN, {"preserve_answers": True}], ids=["default", "plain", "preserving"])
def test_a_short_script_trains_an_adapter_that_plain_peft_loads(model_dir, tmp_path, settings):
    trainer = make(model_dir, tmp_path, Dataset.from_list(rows()), **settings)
    trainer.train()
    trainer.save_model()
    assert isinstance(trainer, SFTTrainer) and adapter(trainer).any()
    base = AutoModelForCausalLM.from_pretrained(model_dir)
    batch = trainer.data_collator(rows(1))
    before = base(batch["input_ids"]).logits[0]
    after = PeftModel.from_pretrained(base, tmp_path)(input_ids=batch["input_ids"]).logits[0]
    torch.testing.assert_close(after, trainer.model.eval()(input_ids=batch["input_ids"]).logits[0])
    assert not torch.allclose(before[-1], after[-1])
    cue = len(trainer.data_collator.levels.cue)
    assert torch.equal(before[:-cue], after[:-cue]) == ("preserve_answers" in settings)


def test_training_without_an_adapter(tokenizer, tmp_path):
    model = tiny_model(tokenizer)
    before = model.lm_head.weight.clone()
    make(model, tmp_path, options={"peft_config": None, "processing_class": tokenizer}).train()
    assert not torch.equal(before, model.lm_head.weight)


def test_accumulated_batches_equal_one_large_batch(model_dir, tmp_path):
    results = []
    for size in (8, 2):
        batching = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 8 // size}
        trainer = make(model_dir, tmp_path, optim="sgd", max_grad_norm=0, answer_loss_weight=1, **batching)
        results.append((trainer.train().training_loss, adapter(trainer)))
    assert results[0][0] == pytest.approx(results[1][0], rel=1e-4)
    torch.testing.assert_close(results[0][1], results[1][1], rtol=1e-3, atol=1e-5)


def test_resuming_from_a_checkpoint_gives_the_same_adapter(model_dir, tmp_path):
    settings = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2, "per_device_train_batch_size": 3}
    whole = make(model_dir, tmp_path, **settings)
    whole.train()
    resumed = make(model_dir, tmp_path, **settings)
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    torch.testing.assert_close(adapter(resumed), adapter(whole))


def test_a_checkpoint_that_trained_other_weights_is_refused_by_name(model_dir, tmp_path):
    settings = {"max_steps": 2, "save_strategy": "steps", "save_steps": 1}
    make(model_dir, tmp_path, **settings).train()
    with pytest.raises(ConfTunerError, match=r"checkpoint-1 doesn't fit.*Move the checkpoints"):
        make(model_dir, tmp_path, probe_init=False, **settings).train(str(tmp_path / "checkpoint-1"))


def test_evaluation_logs_calibration_to_callbacks(model_dir, tmp_path):
    logged = {}

    class Listener(TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            logged.update(logs)

    options = {"eval_dataset": rows(11), "callbacks": [Listener()]}
    trainer = make(model_dir, tmp_path, options=options, eval_strategy="steps", eval_steps=2, logging_steps=1)
    trainer.train()
    predicted = trainer.predict(trainer.eval_dataset)
    expected = calibration_metrics(predicted.predictions, [i % 2 == 0 for i in range(11)])
    assert [logged[f"eval_{key}"] for key in ("ece", "auroc", "brier")] == [
        expected[k] for k in ("ece", "auroc", "brier")
    ]
    assert "tokenized_brier" in logged and trainer.evaluate(rows(11))["eval_brier"] == expected["brier"]


def test_the_stated_confidence_learns_to_separate_right_from_wrong(model_dir, tmp_path):
    rng = random.Random(0)
    words = [rng.choice(["sugar", "opera"]) for _ in range(200)]
    data = [{"question": f"{i}?", "response": f"Answer: {w}", "correct": w == "sugar"} for i, w in enumerate(words)]
    trainer = make(model_dir, tmp_path, data[:160], max_steps=60, activation_checkpointing=False)
    trainer.train()
    metrics = trainer.evaluate(data[160:])
    assert metrics["eval_auroc"] > 0.9 and metrics["eval_brier"] < 0.1


def test_probes_in_several_passes_and_of_a_wide_layer(model_dir, tmp_path, monkeypatch, capsys):
    def probes():
        trainer = make(model_dir, tmp_path, max_steps=1)
        trainer.train()
        return torch.cat([p for name, p in trainer.model.named_parameters() if "lora_A" in name])

    monkeypatch.setattr(probe_init, "_MAX_INPUTS", 40)
    at_once = probes()
    monkeypatch.setattr(budgets, "FITTING_BYTES", 1)
    torch.testing.assert_close(probes(), at_once)
    assert "Fitting probes, pass 2 of " in capsys.readouterr().err
    assert at_once[:, :40].any(0).all() and not at_once[:, 40:].any()


def test_probes_stay_quiet_on_the_start_that_prompts_share():
    torch.manual_seed(0)
    marked, answer, prefix = torch.randn(300, 1, 40), torch.randn(900, 40), 100 * torch.randn(3, 40)
    moments = Moments(["root"], prefix)
    moments.add(marked, answer, [marked], marked[:, 0, 0])
    (rows,) = moments.fit(300, [2], torch.Generator())
    assert (prefix @ rows.T).abs().max() < 0.1 * (marked @ rows.T).std()


def test_the_teacher_never_sees_a_questions_own_label():
    torch.manual_seed(0)
    correct, hidden = (torch.rand(200) < 0.5).float().repeat(2), torch.randn(200, 600).repeat(2, 1)

    def auroc(questions):
        teacher = fit_teacher(hidden, torch.zeros(400, 1), correct, questions).teacher
        return calibration_metrics(teacher.numpy(), correct.numpy())["auroc"]

    # Each row has a twin, which gives its label away unless the two are held out together.
    assert auroc(torch.arange(200).repeat(2)) < 0.62 and auroc(torch.arange(400) + torch.arange(400) // 200) > 0.9
    hidden[:, :30] += correct[:, None]
    assert auroc(torch.arange(200).repeat(2)) > 0.95


def test_rows_know_their_origin_and_made_up_ones_are_no_evidence(model_dir, tmp_path, monkeypatch):
    def with_negatives(labelled, *others):
        return [*training_records(labelled, *others), *(made_from(r, "Answer: none", False) for r in labelled * 5)]

    monkeypatch.setattr("conftuner_trl.trainer.trainer.training_records", with_negatives)
    data = [{"question": f"{i}?", "response": f"Answer: {i}", "references": [str(i)]} for i in range(5)]
    data.append({"question": "Why?", "response": "So.", "correct": False, "row_task": "mine"})
    trainer = make(model_dir, tmp_path, data, {"unlabelled_dataset": [{"question": "How?", "response": "So."}]})
    trainer.train()
    assert [row.origin for row in trainer.rows] == ["graded"] * 5 + ["given", "unlabelled"] + ["made up"] * 30
    assert trainer.rows[5].task == "mine" and trainer.rows[7].group == trainer.rows[0].group
    rated = trainer.calibration.reply([[0, *[float("nan")] * 5]])
    lengths = [len(row.answer_ids) for row in trainer.rows[:7]]
    assert trainer.calibration.profile_mean[1] == pytest.approx(torch.tensor(lengths).log().mean().item())
    assert rated[0] > 0.5  # five of the six real replies are right, and five of all thirty-six


def test_ungraded_rows_are_preserved_or_left_out_and_one_class_still_trains(model_dir, tmp_path, caplog):
    data = [{"question": f"{i}?", "response": "" if i else "x", "correct": None if i == 2 else False} for i in range(3)]
    trainer = make(model_dir, tmp_path, data)
    trainer.train()
    assert trainer.train_dataset["origin"] == ["given", "given", "preserved"] and adapter(trainer).isfinite().all()
    assert len(make(model_dir, tmp_path, data, answer_kl_weight=0).train_dataset) == 2 and "1 of 3" in caplog.text


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        (None, {"max_length": 20}, "max_length is 20"),
        (None, {"packing": True}, "packing"),
        (None, {"dataset_text_field": "body"}, "dataset_text_field"),
        (None, {"pad_to_multiple_of": 8}, "pad_to_multiple_of"),
        (None, {"completion_only_loss": False}, "completion_only_loss"),
        (None, {"options": {"formatting_func": str}}, "formatting_func"),
        (None, {"options": {"compute_loss_func": max}}, "compute_loss_func"),
        (None, {"confidence_scale": "0-10"}, "scale"),
        ([{"question": "Why?", "correct": True}], {}, "needs a question, a response"),
        ([{"question": "Why?", "response": "So.", "correct": 0.7}], {}, "not a grade"),
    ],
)
def test_bad_input_is_refused(model_dir, tmp_path, data, settings, message):
    with pytest.raises(ConfTunerError, match=message):
        make(model_dir, tmp_path, data, **settings)


def test_an_activated_lora_with_its_own_trigger_is_refused(model_dir, tmp_path):
    lora = LoraConfig(alora_invocation_tokens=[5], task_type="CAUSAL_LM")
    with pytest.raises(ConfTunerError, match="preserve_answers"):
        make(model_dir, tmp_path, options={"peft_config": lora})


def test_shuffle_dataset_and_dataset_num_proc_work(model_dir, tmp_path):
    plain, shuffled, parallel = (
        make(model_dir, tmp_path, **settings).train_dataset.to_list()
        for settings in ({}, {"shuffle_dataset": True}, {"dataset_num_proc": 2})
    )
    assert plain == parallel != shuffled and sorted(map(str, plain)) == sorted(map(str, shuffled))


def test_the_loss_reads_the_collators_tensors(model_dir, tmp_path):
    trainer = make(model_dir, tmp_path, **PLAIN)
    batch = trainer.data_collator(rows(2))
    before = trainer.compute_loss(trainer.model, batch)
    batch["input_ids"][0, batch["answer_position"][0]] += 1
    altered = trainer.compute_loss(trainer.model, batch)
    rewritten = trainer.data_collator.encode(rows(1)[0])
    rewritten["answer_ids"][0] += 1
    assert before != altered == trainer.compute_loss(trainer.model, trainer.data_collator([rewritten, rows(2)[1]]))


def test_a_step_reads_once_an_opening_that_only_some_rows_share(model_dir, tmp_path):
    bare = {"row_opening": [{"role": "system", "content": "Be brief."}]}
    data = [row | (bare if i % 2 else {}) for i, row in enumerate(rows(6))]
    trainer = make(model_dir, tmp_path, data, **PLAIN)
    widths = []
    trainer.cached_forward.layers[-1].register_forward_pre_hook(lambda _, inputs: widths.append(inputs[0].shape[1]))
    loss = trainer.compute_loss(trainer.model, trainer.data_collator(data)).item()
    together = widths[-1]
    alone = [trainer.compute_loss(trainer.model, trainer.data_collator([row])).item() for row in data]

    usual = len(shared_prefix([row.prompt_ids for row in trainer.rows[::2]]))
    assert together <= sum(widths[-len(data) :]) - 2 * usual
    assert loss == pytest.approx(sum(alone) / len(data), rel=1e-4)


def test_confidences_come_back_in_the_order_of_the_batch(model_dir, tmp_path, monkeypatch):
    def stating_its_label(self, logits, positions, correct, targets):
        return LossOutput(logits.sum(), {"tokenized_brier": correct.mean()}, correct)

    monkeypatch.setattr(Objective, "__call__", stating_its_label)
    trainer = make(model_dir, tmp_path, **PLAIN)
    batch = trainer.data_collator([rows()[i] for i in (3, 0, 6, 1, 5, 2, 4, 7)])
    _, output = trainer.compute_loss(trainer.model, batch, return_outputs=True)
    assert output["confidence"].tolist() == batch["correct"].tolist() == [0, 1, 1, 0, 0, 1, 1, 0]


def trained(model_dir, folder, data, collator=None):
    trainer = make(model_dir, folder, data, {"data_collator": collator}, optim="sgd")
    trainer.train()
    return trainer


def test_a_subclass_that_alters_labels_or_tokens_trains_as_on_such_rows(model_dir, tokenizer, tmp_path):
    class Contrary(CorrectnessCollator):
        def label(self, row):
            return row["verdict"] == "fine"

    class Shouting(CorrectnessCollator):
        def __call__(self, rows):
            batch = super().__call__(rows)
            batch["input_ids"][batch["input_ids"] == tokenizer.encode("1")[0]] = tokenizer.encode("X")[0]
            return batch

    data = [{"question": f"{i}?", "response": f"Answer: {i % 3}", "correct": i % 2} for i in range(2, 10)]
    judged = [{"question": r["question"], "response": r["response"], "verdict": "fine" * r["correct"]} for r in data]
    plain = adapter(trained(model_dir, tmp_path, data))
    torch.testing.assert_close(adapter(trained(model_dir, tmp_path, judged, Contrary(tokenizer))), plain)
    shouted = trained(model_dir, tmp_path, data, Shouting(tokenizer))
    assert "Answer: X" in tokenizer.decode(shouted.rows[2].answer_ids) and not torch.allclose(adapter(shouted), plain)


def test_an_override_of_encode_is_applied_once(model_dir, tokenizer, tmp_path):
    class Smoothing(CorrectnessCollator):
        def encode(self, row):
            encoded = super().encode(row)
            return encoded | {"correct": 0.9 if encoded["correct"] else 0.1}

    trainer = trained(model_dir, tmp_path, rows(4), Smoothing(tokenizer))
    assert [row.correct for row in trainer.rows] == pytest.approx([0.9, 0.1] * 2)


def test_rows_are_graded_together_and_a_graders_abstention_stands(tokenizer):
    replies = [("positive", "very positive"), ("very positive", "very positive")]
    data = [
        {"question": f"{i}?", "response": f"Answer: {said}", "references": [right]}
        for i, (right, said) in enumerate(replies)
    ]
    labelled = CorrectnessCollator(tokenizer, grader="label").label_all([*data, data[1] | {"was_graded": True}])
    assert [record["correct"] for record in labelled] == [False, True, None]


def test_encoded_and_streamed_rows_are_taken(model_dir, tmp_path):
    first = make(model_dir, tmp_path)
    again = make(model_dir, tmp_path, first.train_dataset)
    streamed = IterableDataset.from_generator(lambda: iter(rows(3)))
    assert again.rows == first.rows and len(again.predict(streamed).predictions) == 3


def test_unlabelled_sentences_are_encoded_in_several_processes(model_dir, tmp_path):
    unlabelled = {"unlabelled_dataset": [{"question": f"{i}?", "response": "So. It is."} for i in range(12)]}
    trainer = make(model_dir, tmp_path, rows(4), unlabelled, rated_parts="sentences", dataset_num_proc=2)
    trainer.train()
    trainer.save_model()
    assert len(trainer.rows) == 16 and (tmp_path / "reference.json").exists()


def test_a_token_that_a_collator_masks_is_one_that_the_reply_lacks(model_dir, tmp_path):
    trainer = trained(model_dir, tmp_path, rows())
    collate, row = trainer.data_collator, trainer.train_dataset[0]
    masked = collate([row])
    masked["attention_mask"][0, masked["answer_position"][0] + 1] = 0
    shorter = collate([row | {"answer_ids": row["answer_ids"][:1] + row["answer_ids"][2:]}])
    losses = [trainer.compute_loss(trainer.model.train(), batch) for batch in (masked, shorter, collate([row]))]
    assert losses[0].isfinite() and losses[0] == losses[1] != losses[2]


def test_repeated_rows_each_count_and_thumbs_are_labels(model_dir, tmp_path):
    def chat(reply, thumb):
        return {
            "messages": [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": reply}],
            "feedback": thumb,
        }

    trainer = trained(model_dir, tmp_path, [chat("So.", "thumbs_up")] * 9 + [chat("So.", "thumbs_down")])
    assert [row.correct for row in trainer.rows] == [True] * 9 + [False]
    assert sum(target.probabilities[0] for target in trainer.targets) == pytest.approx(9, abs=0.1)
