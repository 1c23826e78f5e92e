"""The whole job. Copy this file to change it.

accelerate launch recipes/run.py RECIPE [--key value ...]
"""

import sys

from conftuner_trl import ConfTunerTrainer, Recipe, Results, Run, command_line, parse_recipe


def train(run: Run) -> None:
    """Fine-tune on the model's own answers. The loss is `tokenized_brier_score`, in conftuner_trl/trainer/loss.py."""
    answers = run.answer_and_grade()  # each with a `response`, and `correct`: all that ConfTuner learns from
    trainer = ConfTunerTrainer(
        model=run.model,
        args=run.training_args,
        data_collator=run.collator,
        train_dataset=answers.graded,
        eval_dataset=answers.evaluation,
        unlabelled_dataset=answers.unlabelled,
        processing_class=run.tokenizer,
        peft_config=run.peft_config,
        callbacks=[],  # any `TrainerCallback` of your own
        spec=run.spec,  # how the model is asked, which is saved with the adapter
        reuse=run.reuse,  # what answering has computed already
        study_cache=run.study_cache,
    )
    trainer.train(resume_from_checkpoint=run.last_checkpoint())
    run.save(trainer)


def main(recipe: Recipe) -> Results:
    """Answer, grade, train, evaluate and upload. If the job is stopped, the same command resumes it."""
    # The grader may also be a function of yours: (question, answer, references) -> True, False or None.
    with Run(recipe, grader=recipe.run.grader) as run:
        if run.needs_training:
            run.train_baseline() if run.baseline else train(run)
        results = run.evaluate()
    if recipe.training.push_to_hub:
        run.push_to_hub()
    return results


if __name__ == "__main__":
    with command_line():
        main(parse_recipe(sys.argv[1:]))
