"""ConfTuner: fine-tune on one graded reply to each question, with the tokenized Brier score."""

import copy
from typing import Any

from conftuner_trl.artifacts.run_folder import RunFolder
from conftuner_trl.distributed import print_main
from conftuner_trl.experiment.experiment import Experiment
from conftuner_trl.experiment.splits import Split
from conftuner_trl.methods.base import Answers, Method
from conftuner_trl.records import Record, has_reply, labelled
from conftuner_trl.trainer.checkpoints import fit, saving
from conftuner_trl.trainer.collator import CorrectnessCollator
from conftuner_trl.trainer.trainer import ConfTunerTrainer


class ConfTuner(Method):
    """Hands the run's graded answers to `ConfTunerTrainer`."""

    samples = False

    def train(self, experiment: Experiment, answers: Answers, folder: RunFolder) -> None:
        """Encode each set with its own prompt, and train on them all."""
        args, tokenizer = copy.copy(experiment.recipe.training), experiment.encoder.tokenizer
        args.model_init_kwargs = args.chat_template_path = args.eos_token = None  # these are applied already
        args.push_to_hub, args.hub_token = False, None  # the run uploads at its end, and checkpoints store these

        def encoded(split: Split, records: list[Record]) -> list[dict[str, Any]]:
            collator = CorrectnessCollator(tokenizer, split.prompt, max_length=None)  # the lengths were checked
            return collator.encode_all(labelled(records), args.dataset_num_proc)

        unlabelled = [record for records in answers.unlabelled for record in records if has_reply(record)]
        eval_sets = None
        if args.eval_strategy != "no":
            pairs = zip(experiment.evaluation, answers.evaluation, strict=True)
            eval_sets = {split.name: encoded(split, records) for split, records in pairs}
        trainer = ConfTunerTrainer(
            model=experiment.base.model,
            args=args,
            data_collator=CorrectnessCollator(tokenizer, experiment.train[0].prompt, max_length=None),
            train_dataset=[row for rows in map(encoded, experiment.train, answers.train) for row in rows],
            eval_dataset=next(iter(eval_sets.values())) if eval_sets and len(eval_sets) == 1 else eval_sets,
            processing_class=tokenizer,
            peft_config=experiment.peft_config,
            unlabelled_dataset=unlabelled,
            study_cache=experiment.recipe.run.cache() / "studies" / experiment.source.fingerprint(),
        )
        trainer.usage, trainer.reuse = experiment.usage(), experiment.reuse
        fit(trainer)
        with saving(folder.path):
            trainer.save_model()
            trainer.create_model_card(str(folder.path))
        if trainer.calibration and not trainer.calibration.reply.uses_level:
            print_main(
                "Warning: tuning adds nothing to log-probability on these rows, so `calibrated` rests on that alone."
            )
        trainer.accelerator.free_memory()

    def cost(self, num_samples: int) -> tuple[int, int]:
        """One reply, in training and afterwards."""
        return 1, 1
