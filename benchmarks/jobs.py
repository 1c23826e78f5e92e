"""Time whole jobs, from a loaded model to the last confidence. speed.py calls these."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from baselines import padded_generate, paper_backward
from meters import timed
from peft import get_peft_model
from workload import BATCH_SIZE, lora

from conftuner_trl import ConfidentModel, CorrectnessCollator
from conftuner_trl.bundled import run_script
from conftuner_trl.engine.key_value_store import KeyValueStore
from conftuner_trl.engine.reuse import Reuse
from conftuner_trl.grading import grade
from conftuner_trl.models.answering import answer, in_chunks
from conftuner_trl.models.loading import ModelSource
from conftuner_trl.prompting.replies import parse_reply
from conftuner_trl.records import Record, labelled
from conftuner_trl.run.experiment import Experiment
from conftuner_trl.run.recipe import Recipe, parse_recipe
from conftuner_trl.run.split import Split

Figures = dict[str, Any]
_PAPER_EPOCHS = 2
_STORE_BYTES = 4 * 10**9


def without_loading(work: Callable[[], Any]) -> float:
    """The seconds that the work takes, less those of loading weights."""
    loading, load = [], ModelSource.load

    def timed_load(*arguments: Any) -> Any:
        seconds, model = timed(lambda: load(*arguments))
        loading.append(seconds)
        return model

    with patch.object(ModelSource, "load", timed_load):
        return timed(work)[0] - sum(loading)


def _recipe(name: str, folder: Path | None, scratch: str, flags: list[str]) -> Recipe:
    """With an empty cache. Without a folder of train.jsonl and test.jsonl, on the built-in questions."""
    train, test = (folder / "train.jsonl", folder / "test.jsonl") if folder else ("quickstart", "quickstart")
    places = [f"--output_dir={scratch}/run", f"--cache_dir={tempfile.mkdtemp(dir=scratch)}"]
    return parse_recipe([name, f"--train_data={train}", f"--eval_data={test}", *places, *flags])


def time_default_job(folder: Path | None, flags: list[str], batch_sizes: list[int]) -> Figures:
    """Both sides answer the training rows, train for two epochs, and answer the test rows before and after.

    The baseline answers at whichever of the `batch_sizes` is fastest on a sample of the rows. It leaves a reply
    that reaches the usual limit as it is, where a run goes on to finish it. Our job is also timed under one prompt.
    """
    with tempfile.TemporaryDirectory() as scratch:
        alone = _recipe("smollm2", folder, scratch, [*flags, "--varied_prompt_share=0", f"--output_dir={scratch}/one"])
        recipe = _recipe("smollm2", folder, scratch, flags)
        # Ours goes first, and so pays for whatever is imported on first use.
        ours, one_prompt = (without_loading(partial(run_script, job)) for job in (recipe, alone))
        print(f"Our job took {ours:.0f} s, and {one_prompt:.0f} s under one prompt.", flush=True)
        experiment = Experiment(recipe)
    model, train, test = experiment.base.model, experiment.train_sets[0], experiment.eval_sets[0]
    tokenizer = experiment.encoder.tokenizer
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    collator = CorrectnessCollator(tokenizer, train.prompt)

    def reply(model: Any, records: list[Record], batch_size: int) -> list[Record]:
        prompts = [collator.encoder.prompt(train.prompt.messages(record)) for record in records]
        texts = padded_generate(model, tokenizer, prompts, batch_size, train.first_limit)
        replied = [
            r | {"response": t, "confidence": parse_reply(t).confidence} for r, t in zip(records, texts, strict=True)
        ]
        return grade(replied, train.grader, train.prompt.scale)

    sample = train.records[: max(batch_sizes)]
    best = min(batch_sizes, key=lambda size: batch_sizes[1:] and timed(lambda: reply(model, sample, size))[0])

    def papers_job() -> None:
        rows = labelled(reply(model, train.records, best))
        reply(model, test.records, best)
        tuned = get_peft_model(model, lora()).train()
        optimizer = torch.optim.AdamW([p for p in tuned.parameters() if p.requires_grad], lr=1e-5)
        for start in list(range(0, len(rows), BATCH_SIZE)) * _PAPER_EPOCHS:
            paper_backward(tuned, collator, rows[start : start + BATCH_SIZE])
            optimizer.step()
            optimizer.zero_grad()
        reply(tuned.eval(), test.records, best)

    paper = timed(papers_job)[0]
    return {
        "default_job_rows": {"train": len(train.records), "test": len(test.records)},
        "default_job_seconds": ours,
        "one_prompt_job_seconds": one_prompt,
        "default_over_one_prompt": ours / one_prompt,
        "paper_batch_size": best,
        "paper_job_seconds": paper,
        "job_speedup": paper / ours,
    }


def _answering_seconds(experiment: Experiment, split: Split) -> float:
    """The replies alone. Rows still share their openings, but no hidden states are kept."""
    model = experiment.base
    model.reuse, model.cache_dir = Reuse(KeyValueStore(_STORE_BYTES)), None
    answer(model, split.prompt, split.records[:2], split.first_limit)  # to warm up
    model.forget()

    def answer_all() -> None:
        for chunk in in_chunks(split.records, None):
            answer(model, split.prompt, chunk, split.max_new_tokens, first_limit=split.first_limit)
            model.forget()

    return without_loading(answer_all)


def time_predict(adapter: str, folder: Path | None, flags: list[str]) -> Figures:
    """`predict` with a `rater` run's adapter, against answering the test rows."""
    with tempfile.TemporaryDirectory() as scratch:
        experiment = Experiment(_recipe("rater", folder, scratch, flags))
        answering = _answering_seconds(experiment, experiment.eval_sets[0])
        experiment.base.unload()
        model = ConfidentModel(adapter)
        model.local.source = experiment.with_adapter(adapter).source  # in the same precision
        predicting = without_loading(lambda: model.rate_records(experiment.eval_sets[0].records))
    return {
        "predict_seconds": predicting,
        "predict_answering_seconds": answering,
        "predict_over_answering": predicting / answering,
    }


def time_rater_job(folder: Path | None, flags: list[str]) -> Figures:
    """A `rater` run against answering its rows, and then `time_predict`."""
    with tempfile.TemporaryDirectory() as scratch:
        job = without_loading(lambda: run_script(_recipe("rater", folder, scratch, flags)))
        predicting = time_predict(f"{scratch}/run", folder, flags)
        experiment = Experiment(_recipe("rater", folder, scratch, flags))
        answering = _answering_seconds(experiment, experiment.train_sets[0]) + predicting["predict_answering_seconds"]
    return {
        "rater_job_seconds": job,
        "rater_answering_seconds": answering,
        "rater_job_over_answering": job / answering,
    } | predicting
