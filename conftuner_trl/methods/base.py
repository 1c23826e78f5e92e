"""The interface through which a run uses a method."""

from dataclasses import dataclass

from conftuner_trl.artifacts.run_folder import RunFolder
from conftuner_trl.experiment.evaluation import RecordsByMethod, starting_replies
from conftuner_trl.experiment.experiment import Experiment
from conftuner_trl.records import Record


@dataclass
class Answers:
    """The replies before tuning: a list for each of an experiment's training, evaluation and unlabelled sets."""

    train: list[list[Record]]
    evaluation: list[list[Record]]
    unlabelled: list[list[Record]]


class Method:
    """A run calls `prepare`, `try_out`, `train` and `evaluate`, in that order. A method that trains needs only `train`.

    Attributes:
        trains: whether it saves an adapter.
        samples: whether it samples and grades replies of its own. It then needs accepted answers, and trains a plain
            adapter under our prompt.
    """

    trains = True
    samples = True

    def prepare(self, experiment: Experiment) -> None:
        """Load whatever else training needs, so that a lack shows before hours of answering."""

    def try_out(self, experiment: Experiment) -> None:
        """Take a few rows through what training will do, unless it has already begun."""

    def train(self, experiment: Experiment, answers: Answers, folder: RunFolder) -> None:
        """Train an adapter, and save it in the folder. It must be able to resume there."""
        raise NotImplementedError

    def evaluate(self, experiment: Experiment, untuned: dict[str, RecordsByMethod]) -> dict[str, RecordsByMethod]:
        """Add this method's records to the `untuned` ones of each evaluation set."""
        # The adapter is loaded from what was saved, so that the figures are those of the adapter that users get.
        experiment.base.unload()
        model = experiment.model(experiment.recipe.run.adapter or str(experiment.recipe.training.output_dir))
        results = {}
        for split in experiment.evaluation:
            before = untuned[split.name]
            tuned = experiment.evaluator.tuned(model, split, starting_replies(before))
            results[split.name] = {name: before[name] for name in before if name == "base"} | tuned | before
        return results

    def cost(self, experiment: Experiment) -> tuple[int, int]:
        """How many replies it generates for each training question, and for each question that it is later asked."""
        return experiment.recipe.baseline.num_samples, 1
