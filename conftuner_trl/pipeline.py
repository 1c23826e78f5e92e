"""A whole run: answer, grade, train, evaluate."""

import copy
import gc
import logging
import os
from dataclasses import asdict, replace
from typing import Any

import psutil
import torch
from accelerate import PartialState
from safetensors import SafetensorError

from .collator import CorrectnessCollator
from .diagnosis import result_warnings, training_warnings
from .distributed import on_main, say
from .encoding import ChatEncoder
from .errors import ConfTunerError
from .evaluation import Methods, graded_answers, tuned_methods, untuned_methods
from .generation.local import LocalModel
from .metrics import Metrics, metrics_table, score
from .plan import Assignment, Plan, make_plan
from .recipe import Recipe
from .records import Record, read_json, write_error, write_json, write_records
from .report import write_report
from .run_folder import MarkWholeCheckpoints, RunFolder
from .trainer import ConfTunerTrainer

Results = dict[str, dict[str, Metrics]]


def run(recipe: Recipe) -> Results:
    """Run a recipe, or what is left of it. Returns the metrics by evaluation set and method."""
    _configure_process()
    plan = make_plan(recipe)
    folder = RunFolder(str(recipe.training.output_dir))
    stage = on_main(lambda: folder.open(recipe.given, plan.fingerprints(), recipe.run.overwrite_output_dir))
    if stage == "finished":
        say(f"{folder.path} already holds this run, finished. To run it again, add --overwrite_output_dir.")
    else:
        if stage != "new":
            say(f"Resuming the run in {folder.path}.")
        try:
            _work(recipe, plan, folder, trained=stage == "trained")
        except (MemoryError, RuntimeError) as error:
            if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "allocate memory" not in str(error):
                raise
            raise ConfTunerError(
                "Out of memory. Lower generation_batch_size or per_device_train_batch_size, or set "
                "activation_checkpointing or load_in_4bit. The answers so far are cached."
            ) from error

    results: Results = on_main(lambda: read_json(folder.path / "metrics.json"))
    for name, methods in results.items():
        say(f"\n{name}\n{metrics_table(methods)}")
        for warning in result_warnings(methods):
            say(f"Warning: {warning}")
    say(f"\nThe adapter, metrics.json and report.html are in {folder.path}.")
    return results


def _configure_process() -> None:
    state = PartialState()
    if not state.is_main_process:
        logging.getLogger(__package__).setLevel(logging.ERROR)
    # `accelerate launch` sets one thread unless told otherwise, which would leave a CPU run on one core.
    launched = "ACCELERATE_MIXED_PRECISION" in os.environ and os.environ.get("OMP_NUM_THREADS") == "1"
    if launched and state.device.type == "cpu" and state.num_processes == 1:
        allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        torch.set_num_threads(min(allowed or 1, psutil.cpu_count(logical=False) or 1))


def _work(recipe: Recipe, plan: Plan, folder: RunFolder, trained: bool) -> None:
    encoder = ChatEncoder(plan.tokenizer, plan.train[0].prompt.chat_template_kwargs)
    options = recipe.cache_dir(), recipe.run.generation_batch_size, recipe.training.fast_paths
    base = LocalModel(plan.source, encoder, *options)
    answers = [graded_answers(base, work, f"{work.name}, training answers") for work in plan.train]
    everything = [record for records in answers for record in records]
    on_main(lambda: write_records(folder.records_path("train"), everything))
    train = _graded(everything)
    if not train:
        raise ConfTunerError("No training answer could be graded. Check that the grader suits the accepted answers.")
    accuracy = sum(record["correct"] for record in train) / len(train)
    say(f"{accuracy:.1%} of {len(train)} graded training answers are right.")
    for warning in training_warnings(accuracy):
        say(f"Warning: {warning}")
    methods = {work.name: untuned_methods(base, work, train, recipe.run.p_true) for work in plan.evaluation}

    if not trained:
        _train(recipe, plan, folder, base.model, answers, methods)
        resolved = asdict(recipe.run) | asdict(recipe.model) | recipe.training.to_dict()
        on_main(lambda: folder.record(stage="trained", resolved_recipe=resolved))
    del base
    gc.collect()
    torch.cuda.empty_cache()

    # The tuned model is loaded from what was saved, so that the figures are those of the adapter that users get.
    tuned = LocalModel(
        replace(plan.source, adapter=str(folder.path)), encoder, *options, recipe.training.preserve_answers
    )
    for work in plan.evaluation:
        methods[work.name] = {"base": methods[work.name]["base"]} | tuned_methods(tuned, work) | methods[work.name]
    on_main(lambda: _save_results(folder, methods))


def _train(
    recipe: Recipe, plan: Plan, folder: RunFolder, model: Any, answers: list[list[Record]], methods: dict[str, Methods]
) -> None:
    args = copy.copy(recipe.training)
    args.model_init_kwargs = args.chat_template_path = args.eos_token = None  # these are applied already

    def encoded(work: Assignment, records: list[Record]) -> list[Record]:
        collator = CorrectnessCollator(plan.tokenizer, work.prompt, max_length=None)  # the plan checked the lengths
        return [collator.encode(record) for record in _graded(records)]

    train_rows = [row for work, records in zip(plan.train, answers, strict=True) for row in encoded(work, records)]
    eval_rows = None
    if args.eval_strategy != "no":
        eval_rows = {work.name: encoded(work, methods[work.name]["base"]) for work in plan.evaluation}
    trainer = ConfTunerTrainer(
        model=model,
        args=args,
        data_collator=CorrectnessCollator(plan.tokenizer, plan.train[0].prompt),
        train_dataset=train_rows,
        eval_dataset=next(iter(eval_rows.values())) if eval_rows and len(eval_rows) == 1 else eval_rows,
        processing_class=plan.tokenizer,
        peft_config=plan.peft_config,
        callbacks=[MarkWholeCheckpoints()],
    )
    if checkpoint := args.resume_from_checkpoint or on_main(folder.last_checkpoint):
        say(f"Resuming training from {checkpoint}.")
    try:
        trainer.train(resume_from_checkpoint=checkpoint)
        trainer.save_model()
    except (OSError, SafetensorError) as error:
        raise write_error(folder.path, error) from error
    trainer.accelerator.free_memory()


def _graded(records: list[Record]) -> list[Record]:
    return [record for record in records if record["correct"] is not None and record["response"] is not None]


def _save_results(folder: RunFolder, methods: dict[str, Methods]) -> None:
    for name, by_method in methods.items():
        for method, records in by_method.items():
            write_records(folder.records_path(f"{name}/{method}"), records)
    results = {name: {method: score(rows) for method, rows in by_method.items()} for name, by_method in methods.items()}
    write_json(folder.path / "metrics.json", results)
    write_report(folder.path / "report.html", methods)
    folder.record(stage="finished")
