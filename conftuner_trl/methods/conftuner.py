"""ConfTuner: fine-tune on graded replies to each question, with the tokenized Brier score."""

import copy
import heapq
from dataclasses import replace

from conftuner_trl.artifacts.run_folder import RunFolder
from conftuner_trl.distributed import print_main
from conftuner_trl.errors import ConfTunerError, is_out_of_memory
from conftuner_trl.experiment.experiment import Experiment
from conftuner_trl.experiment.splits import Split
from conftuner_trl.methods.base import Answers, Method
from conftuner_trl.methods.checkpoints import fit
from conftuner_trl.methods.samples import VOTE_TEMPERATURE, sampled_answers
from conftuner_trl.methods.saved_adapter import check_adapter, save_adapter
from conftuner_trl.methods.stages import fixed_rows
from conftuner_trl.methods.trial import try_training
from conftuner_trl.models.answering import as_logged
from conftuner_trl.models.chat import Sampling
from conftuner_trl.models.precision import device
from conftuner_trl.records import Record, has_reply, is_gradable, labelled, updated, without
from conftuner_trl.rows.origins import Origin, made_from
from conftuner_trl.rows.row import LabelledRow
from conftuner_trl.trainer.collator import CorrectnessCollator
from conftuner_trl.trainer.trainer import ConfTunerTrainer

_TRIAL_ROWS, _RECIPES_BATCH = 2, 16


class ConfTuner(Method):
    """Hands the run's graded answers to `ConfTunerTrainer`."""

    samples = False

    def try_out(self, experiment: Experiment) -> None:
        """Answer and grade the longest rows, and train a step on them, so that a failure comes before hours of work."""
        args, split = experiment.recipe.training, experiment.train[0]
        # A GPU gets a whole batch, to try its memory. On a CPU that would take long, and memory is seldom short.
        count = _TRIAL_ROWS if device().type == "cpu" else max(_TRIAL_ROWS, args.per_device_train_batch_size)
        records = heapq.nlargest(count, split.records, key=lambda record: len(str(split.prompt.messages(record))))
        collator = _collator(experiment)
        assert experiment.peft_config
        try:
            if experiment.answerer is experiment.base:
                records = experiment.evaluator.starting_answers(replace(split, records=records), None)
            # The labels are made up, since the passes need one of each kind.
            made_up = (made_from(r, r.get("response") or "?", i % 2 > 0) for i, r in enumerate(records))
            rows = [LabelledRow.from_dict(collator.encode(record | {"fields": {}})) for record in made_up]
            rows = [replace(row, parts=tuple(replace(f, correct=row.correct) for f in row.parts)) for row in rows]
            try_training(experiment.base.model, args, split.spec, collator.levels, experiment.peft_config, rows)
        except (LookupError, TypeError, AttributeError, NotImplementedError, RuntimeError) as error:
            if is_out_of_memory(error):
                raise
            raise ConfTunerError(
                f"A trial of {len(records)} rows failed, so {experiment.source.model_name_or_path} may be of a family "
                f"that isn't supported. Try fast_paths: false. The cause was {type(error).__name__}: {error}"
            ) from error

    def train(self, experiment: Experiment, answers: Answers, folder: RunFolder) -> None:
        """Train on all the sets together, each under its own prompt."""
        args, tokenizer = copy.copy(experiment.recipe.training), experiment.encoder.tokenizer
        args.model_init_kwargs = args.chat_template_path = args.eos_token = None  # these are applied already
        args.push_to_hub, args.hub_token = False, None  # the run uploads at its end, and checkpoints store these

        train = list(map(_with_source, experiment.train, answers.train))
        unlabelled = [r for records in map(_with_source, experiment.unlabelled, answers.unlabelled) for r in records]
        graded = labelled(record for records in train for record in records)
        if any(split.answers_per_question > 1 for split in experiment.train):
            graded += fixed_rows(folder, "samples", lambda: _samples(experiment))
        if args.teacher_weight or not graded:  # a log's rows that nobody labelled
            unlabelled += (r for records in train for r in records if r["correct"] is None and not is_gradable(r))
        eval_sets = None
        if args.eval_strategy != "no":
            if not experiment.evaluation:
                raise ConfTunerError("eval_strategy needs labelled rows. Give eval_data, or remove it.")
            pairs = zip(experiment.evaluation, answers.evaluation, strict=True)
            eval_sets = {split.name: labelled(_with_source(split, records)) for split, records in pairs}
        cache = experiment.recipe.run.cache()
        trainer = ConfTunerTrainer(
            model=experiment.base.model,
            args=args,
            data_collator=_collator(experiment),
            train_dataset=graded,
            eval_dataset=next(iter(eval_sets.values())) if eval_sets and len(eval_sets) == 1 else eval_sets,
            processing_class=tokenizer,
            peft_config=experiment.peft_config,
            unlabelled_dataset=list(filter(has_reply, unlabelled)),
            study_cache=cache / "studies" / experiment.source.cache_key(cache),
        )
        batch = args.world_size * args.per_device_train_batch_size
        if args.world_size > 1 and batch > _RECIPES_BATCH:
            print_main(
                f"Warning: {args.world_size} processes make a batch of {batch} rows, and so fewer steps than the "
                f"recipes' {_RECIPES_BATCH} rows do. per_device_train_batch_size sets each process's share."
            )
        trainer.spec, trainer.reuse = experiment.spec, experiment.reuse
        fit(trainer)
        trained = save_adapter(trainer, experiment, folder.path)
        if trainer.calibration and not trainer.calibration.uses_level:
            print_main(
                "Warning: tuning adds nothing to the free signals on these rows, so `calibrated` leaves the level out."
            )
        del trainer
        check_adapter(trained, experiment, folder.path)

    def cost(self, experiment: Experiment) -> tuple[int, int]:
        """The most that any training set asks for, and one reply afterwards."""
        return max((split.answers_per_question for split in experiment.train), default=1), 1


def _samples(experiment: Experiment) -> list[Record]:
    """The distinct graded samples of each set that asks for several answers, under the prompt that a vote will have."""
    kept, drawn = [], 0
    for split in (split for split in experiment.train if split.answers_per_question > 1):
        usually_asked = replace(split, records=[without(record, "row_opening") for record in split.records])
        sampling = Sampling(split.answers_per_question - 1, VOTE_TEMPERATURE, seed=experiment.recipe.training.seed)
        for samples in sampled_answers(experiment.answerer, experiment.base, usually_asked, sampling):
            distinct = {sample["response"]: sample | {"row_origin": Origin.SAMPLED} for sample in labelled(samples)}
            kept += _with_source(split, list(distinct.values()))
            drawn += len(samples)
    print_main(f"Training also on {len(kept)} of {drawn} samples. Any others repeat one of those, or have no grade.")
    return kept if experiment.answerer is experiment.base else as_logged(kept)


def _with_source(split: Split, records: list[Record]) -> list[Record]:
    return [updated(record, {"row_source": split.source}) for record in records]


def _collator(experiment: Experiment) -> CorrectnessCollator:
    """The rows' lengths have been checked."""
    prompts = {split.source: split.prompt for split in experiment.train + experiment.evaluation + experiment.unlabelled}
    prompt, parts = experiment.train[0].prompt, experiment.spec.parts
    return CorrectnessCollator(experiment.encoder, prompt, max_length=None, rated_parts=parts, task_prompts=prompts)
