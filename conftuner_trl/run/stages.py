"""`Run`: the stages of a job around its trainer. recipes/run.py calls them in order."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property
from typing import Any, Self

from accelerate import PartialState

from conftuner_trl.data.summary import summarise
from conftuner_trl.distributed import print_main, run_on_main
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.evaluation.diagnosis import check_labels_differ
from conftuner_trl.evaluation.overview import Results
from conftuner_trl.hub.model_files import destination_of
from conftuner_trl.hub.reloading import Outputs
from conftuner_trl.hub.run_folder import RunFolder
from conftuner_trl.migrations import stored_prompt_variants
from conftuner_trl.outputs import as_private_as
from conftuner_trl.records import Record, labelled
from conftuner_trl.run.answers import Answers, for_trainer, training_replies
from conftuner_trl.run.evaluator import RecordsByMethod
from conftuner_trl.run.experiment import Experiment
from conftuner_trl.run.other_prompts import bare_answers, varied_answers
from conftuner_trl.run.preserving import preserved_pairs, replies_to_preserved
from conftuner_trl.run.recipe import Recipe
from conftuner_trl.run.results import print_results, save_results
from conftuner_trl.run.samples import fixed_rows
from conftuner_trl.run.saved_adapter import check_adapter, save_adapter
from conftuner_trl.run.saved_recipe import as_begun
from conftuner_trl.run.split import Split
from conftuner_trl.run.tracking import Trackers
from conftuner_trl.run.trial import try_out
from conftuner_trl.storage import read_json, write_records
from conftuner_trl.trainer.checkpoints import last_checkpoint
from conftuner_trl.wings import find

_RECIPES_BATCH = 16


class Run(Experiment):
    """A recipe's job. Inside `with Run(recipe) as run`, it holds its folder and knows how far an earlier try got.

    The attributes of an `Experiment` are what a `ConfTunerTrainer` is built from.

    Args:
        recipe: the settings.
        grader: a grader's name, or a function of (question, answer, references), in place of the recipe's.

    Attributes:
        needs_training: False if the adapter has been trained already, or the job only evaluates.
        baseline: the baseline of the paper that the recipe's `method` names, if it names one.
    """

    def __init__(self, recipe: Recipe, grader: str | Callable[..., bool | None] | None = None) -> None:
        self.folder, prompts = RunFolder(str(recipe.training.output_dir)), None
        if not recipe.run.overwrite_output_dir and (earlier := run_on_main(self.folder.trained_run)):
            recipe = as_begun(recipe, earlier, self.folder.path)
            if earlier["format_version"] == 1:
                prompts = run_on_main(lambda: stored_prompt_variants(self.folder.training_records()))
        method = recipe.run.method
        self.baseline: Any = None if method == "conftuner" else find("paper.baseline:get_baseline", method)(method)
        trains = not recipe.run.adapter and (not self.baseline or self.baseline.trains)
        if recipe.training.push_to_hub and not trains:
            raise ConfTunerError("This job trains no adapter to upload. Remove push_to_hub, or use `conftuner push`.")
        self._inputs = [*recipe.run.files(), *filter(None, [recipe.training.chat_template_path])]
        with as_private_as(self._inputs):  # `datasets` copies the rows that it reads into a cache of its own
            super().__init__(recipe, trains, bool(self.baseline), grader, prompts)
        if recipe.training.push_to_hub:
            run_on_main(destination_of(recipe.training).check)
        if trains and self.baseline:
            self.baseline.prepare(self)
        self._trained: Outputs | None = None
        self._trackers: Trackers | None = None

    def __enter__(self) -> Self:
        recipe, asked = self.recipe, self.folder
        with ExitStack() as held:
            held.enter_context(as_private_as(self._inputs, [asked.path, recipe.run.cache()]))
            run_on_main(lambda: held.enter_context(asked.locked()))
            overwrite = recipe.run.overwrite_output_dir
            self.folder, self._stage = run_on_main(lambda: asked.open(self._manifest(), overwrite, self._inputs))
            self.needs_training = bool(self.peft_config) and self._stage in ("new", "started")
            # A run that replaces another is written elsewhere until it has finished.
            held.callback(setattr, recipe.training, "output_dir", recipe.training.output_dir)
            recipe.training.output_dir = str(self.folder.path)
            self._announce()
            self._held = held.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._held.close()

    def answer_and_grade(self) -> Answers:
        """Have the base model answer each question, and mark each answer right or wrong. Answers are cached."""
        if not run_on_main(self.folder.has_training):
            print_main("Loading the model, and trying each stage on a few rows.")
            try_out(self)
        if graded := labelled(self._replies):
            check_labels_differ(graded)
        args = self.recipe.training
        if args.world_size > 1 and (batch := args.world_size * args.per_device_train_batch_size) > _RECIPES_BATCH:
            print_main(
                f"Warning: {args.world_size} processes make a batch of {batch} rows, and so fewer steps than the "
                f"recipes' {_RECIPES_BATCH} rows do. per_device_train_batch_size sets each process's share."
            )
        # These come before the evaluation's, whose states would take their room until training.
        varied = fixed_rows(self.folder, "varied", lambda: varied_answers(self)) if self.varied_prompt_share else []
        self._start_training()
        answers = for_trainer(self, self._replies_by_set, self._untuned, self.folder)
        answers.graded += varied
        return answers

    def last_checkpoint(self) -> str | None:
        """Where training should resume: the recipe's checkpoint, or else the latest that was written whole."""
        return last_checkpoint(self.recipe.training)

    def save(self, trainer: Any) -> None:
        """Save the trainer's adapter. Then let go of the trainer, so that the weights are not in memory twice."""
        self._trackers = Trackers.of(trainer)
        self._trained = save_adapter(trainer, self, self.folder.path)
        calibration = getattr(trainer, "calibration", None)
        if calibration and getattr(calibration, "is_checked", True) and not calibration.uses_level:
            print_main("Warning: tuning adds nothing to the free signals here, so `calibrated` leaves the level out.")

    def train_baseline(self) -> None:
        """Train and save the `baseline`, which has a trainer of its own."""
        self._start_training()
        self.baseline.train(self)

    def evaluate(self) -> Results:
        """Check the saved adapter, compare it with its rivals, and write the report and the card.

        Returns:
            The metrics by evaluation set and method, as metrics.json has them.
        """
        if self.needs_training:
            self._finish_training()
        if self._stage != "finished":
            untuned, starting = self._untuned, self._starting_preserved
            methods = self.compare(untuned) if not self.baseline else self.baseline.evaluate(self, untuned)
            bare = bare_answers(self) if self.peft_config and not self.baseline else []
            others: dict[str, Any] = {"bare": bare, "preserved": preserved_pairs(self, starting)}
            self.tuned.unload()
            run_on_main(lambda: save_results(self, self.folder, methods, self._replies, others))
            run_on_main(self._track)
            self.folder = run_on_main(self.folder.put_in_place)
        results: Results = run_on_main(lambda: read_json(self.folder.path / "metrics.json"))
        print_results(results, self.folder, has_adapter=bool(self.peft_config))
        return results

    def push_to_hub(self) -> None:
        """Upload the adapter and its card to the recipe's `hub_model_id`. No question or answer is uploaded."""
        destination = destination_of(self.recipe.training, self.recipe.run.hub_base_model)
        print_main(f"Uploaded to {run_on_main(lambda: destination.upload(self.folder.path))}.")

    def _track(self) -> None:
        args = self.training_args
        (self._trackers or Trackers.started(args)).log(args, read_json(self.folder.path / "metrics.json"))

    def _manifest(self) -> dict[str, Any]:
        """What run.json records."""
        recipe, state = self.recipe, PartialState()
        answers = max((split.answers_per_question for split in self.train_sets), default=1)
        samples, replies = self.baseline.cost(self) if self.baseline else (answers, 1)
        launch = {"type": state.distributed_type.value, "processes": state.num_processes, "device": state.device.type}
        return {
            "recipe": recipe.given,
            "method": {"name": recipe.run.method, "training_samples_each": samples, "replies_per_question": replies},
            "fingerprints": self.fingerprints(),
            "seed": recipe.training.seed,
            "launch": launch,
            "dtype": self.source.resolved_dtype(),
            "tasks": {split.name: split.task_name for split in self.eval_sets},
            "resolved_recipe": recipe.resolved(),
        }

    def _announce(self) -> None:
        """Say how far the run had got, how each file was read, and how it will be graded."""
        path, skipped_path = self.folder.path, self.folder.records_path("skipped")
        if self._stage == "finished":
            return print_main(f"{path} already holds this run, finished. To run it again, add --overwrite_output_dir.")
        if self._stage != "new":
            print_main(f"Resuming the run in {path}.")
        for reading in self.readings:
            print_main(summarise(reading, self.prompts.get(reading.source)))
        if skipped := [row for reading in self.readings for row in reading.skipped()]:
            run_on_main(lambda: write_records(skipped_path, skipped))
            print_main(f"{len(skipped)} skipped rows are in {skipped_path}, each with its reason.")
        for split in self.train_sets + self.eval_sets:
            if split.auto_rules:
                print_main(f"{split.name}: auto grades {split.auto_rules}.")

    @cached_property
    def _replies_by_set(self) -> list[list[Record]]:
        return training_replies(self, self.folder)

    @property
    def _replies(self) -> list[Record]:
        """All the training replies, graded or not."""
        return [record for records in self._replies_by_set for record in records] or self.earlier_replies

    @cached_property
    def _untuned(self) -> dict[str, RecordsByMethod]:
        """Each evaluation set's records by each method that needs no tuning."""
        # With no labels, the rivals learn from the rows that the adapter does, and never from those that score it.
        if not (taught := labelled(self._replies)) and self.spec.without_labels and self.eval_sets:
            taught = self.spec.with_own_labels(self._replies, self.spec.levels(self.base.encoder))
        return {split.name: self.evaluator.untuned(split, taught, self.recipe.run.p_true) for split in self.eval_sets}

    @cached_property
    def _starting_preserved(self) -> list[Split]:
        return replies_to_preserved(self, self.base, "starting model")

    def _start_training(self) -> None:
        _ = (
            self._untuned,
            self._starting_preserved,
        )  # the base model is evaluated now, since training puts the adapter into it
        run_on_main(self.folder.check_no_file_was_added)
        self._started = time.monotonic()

    def _finish_training(self) -> None:
        if self._trained is None:
            raise ConfTunerError("There is no adapter to evaluate. Train one, and call run.save(trainer) first.")
        print_main("Loading the saved adapter, to check that it is the model that was trained.")
        check_adapter(self._trained, self, self.folder.path)
        questions = sum(len(split.records) for split in self.train_sets)
        cost = {"seconds": round(time.monotonic() - self._started, 1), "questions": questions}
        run_on_main(lambda: self.folder.reach("trained", training=cost))
        self.needs_training = False
