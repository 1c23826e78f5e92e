"""The training stage of a run."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from transformers import TrainerCallback

from .collator import CorrectnessCollator
from .distributed import on_main, say
from .evaluation import Methods
from .plan import Assignment, Plan
from .records import Record, labelled, write_error, write_text
from .trainer import ConfTunerTrainer

_WHOLE = "_complete"


def train_conftuner(plan: Plan, answers: list[list[Record]], methods: dict[str, Methods]) -> None:
    args = copy.copy(plan.recipe.training)
    args.model_init_kwargs = args.chat_template_path = args.eos_token = None  # these are applied already
    args.push_to_hub, args.hub_token = False, None  # the run uploads at its end, and checkpoints store these arguments

    def encoded(work: Assignment, records: list[Record]) -> list[Record]:
        collator = CorrectnessCollator(plan.tokenizer, work.prompt, max_length=None)  # the plan checked the lengths
        return [collator.encode(record) for record in labelled(records)]

    train_rows = [row for work, records in zip(plan.train, answers, strict=True) for row in encoded(work, records)]
    eval_rows = None
    if args.eval_strategy != "no":
        eval_rows = {work.name: encoded(work, methods[work.name]["base"]) for work in plan.evaluation}
    trainer = ConfTunerTrainer(
        model=plan.base.model,
        args=args,
        data_collator=CorrectnessCollator(plan.tokenizer, plan.train[0].prompt),
        train_dataset=train_rows,
        eval_dataset=next(iter(eval_rows.values())) if eval_rows and len(eval_rows) == 1 else eval_rows,
        processing_class=plan.tokenizer,
        peft_config=plan.peft_config,
        study_cache=plan.recipe.run.cache() / "studies" / plan.source.fingerprint(),
    )
    trainer.base_revision, trainer.black_box = plan.source.model_revision, plan.recipe.run.black_box
    fit(trainer)
    with saving(args.output_dir):
        trainer.save_model()
    trainer.accelerator.free_memory()


def fit(trainer: Any) -> None:
    """Train, from the latest checkpoint that was written to the end."""
    folder = Path(trainer.args.output_dir)
    trainer.add_callback(_MarkWholeCheckpoints())
    if checkpoint := trainer.args.resume_from_checkpoint or on_main(lambda: _last_checkpoint(folder)):
        say(f"Resuming training from {checkpoint}.")
    save = trainer._save_checkpoint

    def save_checkpoint(*arguments: Any) -> None:
        with saving(folder):
            save(*arguments)

    trainer._save_checkpoint = save_checkpoint
    trainer.train(resume_from_checkpoint=checkpoint)


@contextmanager
def saving(folder: str | Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError, RuntimeError) as error:  # torch.save reports a full disk as a RuntimeError
        raise write_error(folder, error) from error


def _sizes(checkpoint: Path) -> str:
    files = sorted(path for path in checkpoint.rglob("*") if path.is_file() and path.name != _WHOLE)
    return "".join(f"{path.relative_to(checkpoint).as_posix()} {path.stat().st_size}\n" for path in files)


def _last_checkpoint(folder: Path) -> str | None:
    marked = [marker.parent for marker in folder.glob(f"checkpoint-*/{_WHOLE}")]
    for checkpoint in sorted(marked, key=lambda path: -int(path.name.split("-")[1])):
        listed = (checkpoint / _WHOLE).read_text(encoding="utf-8").splitlines()
        if set(listed) <= set(_sizes(checkpoint).splitlines()):
            return str(checkpoint)
        say(f"Skipping {checkpoint}: a file in it is missing or cut short.")
    return None


class _MarkWholeCheckpoints(TrainerCallback):
    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        checkpoint = Path(args.output_dir) / f"checkpoint-{state.global_step}"
        args.distributed_state.wait_for_everyone()
        if args.should_save:
            write_text(checkpoint / _WHOLE, _sizes(checkpoint))
