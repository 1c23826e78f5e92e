"""The training stage of a run."""

import copy

from .checkpoints import fit, saving
from .collator import CorrectnessCollator
from .evaluation import Methods
from .plan import Assignment, Plan
from .records import Record, labelled
from .trainer import ConfTunerTrainer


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
    trainer.usage = plan.usage()
    fit(trainer)
    with saving(args.output_dir):
        trainer.save_model()
    trainer.accelerator.free_memory()
