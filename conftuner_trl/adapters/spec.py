"""How an adapter is trained and used. A recipe's keys become a `Spec` once, and it is saved with the adapter."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from peft import LoraConfig, PeftConfig
from torch import Tensor

from conftuner_trl.errors import ConfTunerError
from conftuner_trl.evaluation.calibration import Rate, ReplyCalibration
from conftuner_trl.prompting.encoding import ChatEncoder
from conftuner_trl.prompting.levels import LevelTree
from conftuner_trl.prompting.prompts import Prompt
from conftuner_trl.prompting.scales import get_scale
from conftuner_trl.records import Message, Record
from conftuner_trl.rows.encoding import EncodedReply
from conftuner_trl.rows.origins import Origin
from conftuner_trl.rows.row import LabelledRow
from conftuner_trl.rows.targets import RowTargets
from conftuner_trl.teacher.study import Study


@dataclass(frozen=True)
class Spec(ABC):
    """All that there is to know about an adapter, besides its weights.

    Each subclass is a *variant*. It says where a row's confidence positions are, where the adapter acts, how it is
    initialised, and what gives `calibrated`.

    Attributes:
        prompt: the format of the conversations and of the confidence.
        activated: whether the adapter acts only from the cue on. Otherwise it is a plain one, which acts everywhere.
        writes: whether its model writes replies. Otherwise it only rates those of other models.
        parts: `fields` or `sentences`, if each of those is rated as well as the whole reply.
        max_new_tokens: the longest reply.
        base_revision: the base model's revision on the Hub.
        columns: the column flags that the training data was read with.
        knows_small_talk: whether the model was taught to leave the line off a reply that claims nothing.
        can_write: whether this variant's model could write a reply at all. If not, every row must bring one.
        without_labels: if this variant can be trained with no labels, what the user is then told of its scale.
        threshold_column: the rating that a threshold applies to by default, if the adapter has a calibration.
        rater: the variant's subclass of `Rater`, if it has one.
        objective: the variant's subclass of `Objective`, if it has one.
        fixed_keys: the keys of `ConfTunerConfig` that can have only one value for this variant.
        fixed_because: why those keys are fixed, for the error message.
    """

    prompt: Prompt = field(default_factory=Prompt)
    activated: bool = False
    writes: bool = True
    parts: str | None = None
    max_new_tokens: int = 512
    base_revision: str | None = None
    columns: Mapping[str, Any] = field(default_factory=dict)
    knows_small_talk: bool = False

    can_write: ClassVar[bool] = True
    without_labels: ClassVar[str] = ""
    threshold_column: ClassVar[str] = "confidence"
    rater: ClassVar[Any] = None
    objective: ClassVar[Any] = None
    fixed_keys: ClassVar[Mapping[str, Any]] = {}
    fixed_because: ClassVar[str] = ""

    @property
    def states_confidence(self) -> bool:
        """Whether the tuned model ends each of its replies with its confidence, unasked."""
        return self.writes and not self.activated

    @property
    def keeps_replies(self) -> bool:
        """Whether the replies after tuning are, by construction, the very ones from before."""
        return self.prompt.from_application or not self.writes

    def levels(self, encoder: ChatEncoder) -> LevelTree:
        """The tokens of the prompt's scale."""
        return LevelTree(encoder, get_scale(self.prompt.scale))

    def invocation(self, levels: LevelTree) -> list[int]:
        """The tokens that switch the adapter on. A plain one has none."""
        return levels.cue if self.activated else []

    def adapter(self, config: PeftConfig | None, levels: LevelTree) -> PeftConfig | None:
        """The adapter's config, or for an activated one a copy that acts only from its invocation on."""
        if not self.activated:
            return config
        if not isinstance(config, LoraConfig):
            raise ConfTunerError("preserve_answers needs a LoraConfig as peft_config.")
        activated = copy.deepcopy(config)
        activated.alora_invocation_tokens, activated.task_type = self.invocation(levels), "CAUSAL_LM"
        return activated

    @classmethod
    def learning_rate(cls, args: Any, stack: Sequence[Any] = (), probes: dict[str, Any] | None = None) -> float:
        """The default learning rate: high only if the adapter can't change replies, or loss terms hold them in place.

        Args:
            args: the `ConfTunerConfig`.
            stack: the model's decoder layers, once it has been loaded.
            probes: the LoRA layers that start as probes, once the model has been loaded.
        """
        return 1e-3 if args.preserve_answers or (args.answer_kl_weight and args.format_weight) else 1e-4

    def check_log(self, logged: Sequence[Record]) -> None:  # noqa: B027
        """Refuse training rows with replies that this variant can learn nothing from. Most take any."""

    def with_own_labels(self, records: Sequence[Record], levels: LevelTree) -> list[Record]:
        """The records of a log that has no labels, graded by what this variant can tell unaided. By default, none."""
        return []

    def encode(self, record: Mapping[str, Any], levels: LevelTree) -> LabelledRow:
        """Tokenize a record that has a reply, with its labels, group, task and label source."""
        asked, (answer, parts) = levels.encoder.prompt(self.conversation(record)), self.encode_reply(record, levels)
        about = record.get("row_group"), record.get("row_task"), record.get("row_origin", Origin.GIVEN)
        weight = float(record.get("row_weight") or 1)
        return LabelledRow(tuple(asked), tuple(answer), record.get("correct"), tuple(parts), *about, weight)

    def conversation(self, record: Mapping[str, Any]) -> list[Message]:
        """What the model reads before a reply that it rates."""
        return self.prompt.messages(record)

    @abstractmethod
    def encode_reply(self, record: Mapping[str, Any], levels: LevelTree) -> EncodedReply:
        """The reply's tokens, ending with the one that closes it, and its rated parts: JSON fields or sentences."""

    @abstractmethod
    def teach(self, study: Study) -> list[RowTargets]:
        """Fit the teacher in the precompute pass, and return each training row's targets for the loss."""

    @abstractmethod
    def start_adapter(self, study: Study, targets: Sequence[RowTargets], layers: dict[str, Any]) -> dict[str, Tensor]:
        """Initialise the LoRA `layers` to predict the teacher's estimates. Returns the weights it froze, by name."""

    @abstractmethod
    def calibrate(
        self, rows: Sequence[LabelledRow], targets: Sequence[RowTargets], rate: Rate, levels: LevelTree
    ) -> ReplyCalibration:
        """Fit `calibrated` on the training rows, once the adapter is trained."""
