"""Take a few rows through every pass of training, so that a model which can't be trained fails in the first minute."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from peft import LoraConfig, get_peft_model

from conftuner_trl.engine.forward import CachedForward
from conftuner_trl.engine.packing import shared_prefix
from conftuner_trl.models.rating import tuned_levels
from conftuner_trl.prompting.levels import LevelTree
from conftuner_trl.prompting.rows import LabelledRow
from conftuner_trl.prompting.spec import Spec
from conftuner_trl.trainer.config import ConfTunerConfig
from conftuner_trl.trainer.probe_init import fit_probes, fresh_layers
from conftuner_trl.trainer.relay import build_relay
from conftuner_trl.trainer.targets import compute_targets
from conftuner_trl.trainer.trainer import adapter_for, objective_for


def try_training(
    base: Any, args: ConfTunerConfig, spec: Spec, levels: LevelTree, adapter: LoraConfig, rows: Sequence[LabelledRow]
) -> None:
    """The teacher, one layer's probes, a step's gradients and a rating, on an adapter that is then taken off again."""
    model, objective = (
        get_peft_model(base, adapter_for(spec, copy.deepcopy(adapter), levels)),
        objective_for(args, spec, levels),
    )
    prefix, positions = shared_prefix([row.prompt_ids for row in rows]), list(map(objective.positions, rows))
    forward = CachedForward(model, prefix, len(spec.invocation(levels)), 2**30, args.fast_paths)

    targets = compute_targets(forward, rows, positions, levels, (), spec, progress=False)
    if args.teacher_weight and args.probe_init is not False:
        layers = fresh_layers(model)
        if spec.is_verifier:  # with no probes, but frozen as it will be, since that sets the memory of a step
            frozen = build_relay(forward, layers, lambda *_: {}, len(levels.forks), [row.tree for row in positions])
            layers = {name: layer for name, layer in layers.items() if name not in frozen}
        one_layer = dict(list(layers.items())[:1])
        fit_probes(forward, objective, rows, [row.labels() for row in rows], one_layer, progress=False)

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
