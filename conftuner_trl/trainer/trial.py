"""Take a few rows through every pass of training, so that a model which can't be trained fails in the first minute."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from peft import LoraConfig, get_peft_model

from conftuner_trl.engine.forward import CachedForward
from conftuner_trl.engine.packing import shared_prefix
from conftuner_trl.models.rating import tuned_levels
from conftuner_trl.prompting.rows import LabelledRow, invocation
from conftuner_trl.trainer.collator import CorrectnessCollator
from conftuner_trl.trainer.config import ConfTunerConfig
from conftuner_trl.trainer.probe_init import fit_probes, fresh_layers
from conftuner_trl.trainer.targets import compute_targets
from conftuner_trl.trainer.trainer import activated, objective_for


def try_training(
    base: Any, args: ConfTunerConfig, collator: CorrectnessCollator, adapter: LoraConfig, rows: Sequence[LabelledRow]
) -> None:
    """The teacher, one layer's probes, a step's gradients and a rating, on an adapter that is then taken off again."""
    levels, objective = collator.levels, objective_for(args, collator.levels)
    adapter = (
        activated(adapter, invocation(collator.prompt, levels)) if args.preserve_answers else copy.deepcopy(adapter)
    )
    model = get_peft_model(base, adapter)
    prompts, positions = [row.prompt_ids for row in rows], list(map(objective.positions, rows))
    acts_on = len(invocation(collator.prompt, levels)) if args.preserve_answers else 0
    forward = CachedForward(model, shared_prefix(prompts), acts_on, 2**30, args.fast_paths)

    targets = compute_targets(forward, rows, positions, levels, (), args.own_prompt, progress=False)
    if args.teacher_weight and args.probe_init:
        one_layer = dict(list(fresh_layers(model).items())[:1])
        fit_probes(forward, objective, {row: row.labels() for row in rows}, one_layer, progress=False)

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
