"""Take a few rows through every pass of training, so that a model which can't be trained fails in the first minute."""

import copy
import heapq
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from peft import LoraConfig, get_peft_model

from conftuner_trl.adapters.spec import Spec
from conftuner_trl.engine.forward import CachedForward
from conftuner_trl.engine.packing import shared_prefix
from conftuner_trl.errors import ConfTunerError, is_out_of_memory
from conftuner_trl.models.precision import device
from conftuner_trl.models.rating import tuned_levels
from conftuner_trl.prompting.levels import LevelTree
from conftuner_trl.rows.origins import made_from
from conftuner_trl.rows.row import LabelledRow
from conftuner_trl.run.experiment import Experiment
from conftuner_trl.teacher.probe_init import fresh_layers
from conftuner_trl.teacher.study import Study
from conftuner_trl.trainer.config import ConfTunerConfig
from conftuner_trl.trainer.trainer import objective_for

_TRIAL_ROWS = 2


def try_out(experiment: Experiment) -> None:
    """Answer and grade the longest rows, and train a step on them, so that a failure comes before hours of work."""
    args, split = experiment.recipe.training, experiment.train_sets[0]
    # A GPU gets a whole batch, to try its memory. On a CPU that would take long, and memory is seldom short.
    count = _TRIAL_ROWS if device().type == "cpu" else max(_TRIAL_ROWS, args.per_device_train_batch_size)
    records = heapq.nlargest(count, split.records, key=lambda record: len(str(split.prompt.messages(record))))
    collator = experiment.collator
    assert experiment.peft_config
    try:
        if experiment.answerer is experiment.base:
            records = experiment.evaluator.starting_answers(replace(split, records=records), None)
        # The labels are made up, since the passes need one of each kind.
        made_up = (made_from(r, r.get("response") or "?", i % 2 > 0) for i, r in enumerate(records))
        rows = [LabelledRow.from_dict(collator.encode(record | {"fields": {}})) for record in made_up]
        rows = [replace(row, parts=tuple(replace(f, correct=row.correct) for f in row.parts)) for row in rows]
        _try_training(experiment.base.model, args, split.spec, collator.levels, experiment.peft_config, rows)
    except (LookupError, TypeError, AttributeError, NotImplementedError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise
        raise ConfTunerError(
            f"A trial of {len(records)} rows failed, so {experiment.source.model_name_or_path} may be of a family "
            f"that isn't supported. Try fast_paths: false. The cause was {type(error).__name__}: {error}"
        ) from error


def _try_training(
    base: Any, args: ConfTunerConfig, spec: Spec, levels: LevelTree, adapter: LoraConfig, rows: Sequence[LabelledRow]
) -> None:
    """The teacher, one layer's probes, a step's gradients and a rating, on an adapter that is then taken off again."""
    model = get_peft_model(base, spec.adapter(copy.deepcopy(adapter), levels))
    objective = objective_for(args, spec, levels)
    prefix, positions = shared_prefix([row.prompt_ids for row in rows]), list(map(objective.positions, rows))
    forward = CachedForward(model, prefix, len(spec.invocation(levels)), 2**30, args.fast_paths)

    study = Study(forward, rows, positions, levels, is_trial=True)
    targets = spec.teach(study)
    if args.teacher_weight and args.probe_init is not False:  # from so few rows, the teacher's estimates may be alike
        certain = [replace(found, probabilities=row.labels()) for row, found in zip(rows, targets, strict=True)]
        spec.start_adapter(study, certain, fresh_layers(model))

    if args.activation_checkpointing:
        model.activation_checkpointing_enable()
    precision = torch.autocast(base.device.type, torch.float16 if args.fp16 else torch.bfloat16, args.fp16 or args.bf16)
    with precision:
        logits = forward.logits(model.train(), [row.tree for row in positions], [row.keep() for row in positions])
    correct = torch.tensor([label for row in rows for label in row.labels()], device=logits.device)
    objective(logits, positions, correct, targets).loss.backward()
    if args.activation_checkpointing:
        model.activation_checkpointing_disable()

    with precision:
        list(tuned_levels(forward, model.eval(), rows[:1], levels))
    model.unload()
