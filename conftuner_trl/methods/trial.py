"""Take a few rows through every pass of training, so that a model which can't be trained fails in the first minute."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from peft import LoraConfig, get_peft_model

from conftuner_trl.engine.forward import CachedForward
from conftuner_trl.engine.packing import shared_prefix
from conftuner_trl.kinds import Spec
from conftuner_trl.models.rating import tuned_levels
from conftuner_trl.prompting.levels import LevelTree
from conftuner_trl.rows.row import LabelledRow
from conftuner_trl.teacher.probe_init import fresh_layers
from conftuner_trl.teacher.study import Study
from conftuner_trl.trainer.config import ConfTunerConfig
from conftuner_trl.trainer.trainer import objective_for


def try_training(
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
