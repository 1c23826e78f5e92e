"""How an adapter is used. A recipe's keys become a `Spec` once, and it is saved with the adapter."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from conftuner_trl.prompting.encoding import ChatEncoder
from conftuner_trl.prompting.levels import LevelTree
from conftuner_trl.prompting.prompts import Prompt
from conftuner_trl.prompting.rows import LabelledRow, encode_row, encode_sentences, invocation
from conftuner_trl.prompting.scales import get_scale


@dataclass(frozen=True)
class Spec:
    """All that a writer and a rater need to know about an adapter, besides its weights.

    Attributes:
        prompt: the format of the conversations and of the confidence.
        activated: whether the adapter acts only from the cue on. Otherwise it is a plain one, which acts everywhere.
        writes: whether its model writes replies. Otherwise it only rates those of other models.
        parts: `fields` or `sentences`, if each of those is rated as well as the whole reply.
        max_new_tokens: the longest reply.
        base_revision: the base model's revision on the Hub.
        columns: the column flags that the training data was read with.
    """

    prompt: Prompt = field(default_factory=Prompt)
    activated: bool = False
    writes: bool = True
    parts: str | None = None
    max_new_tokens: int = 512
    base_revision: str | None = None
    columns: Mapping[str, Any] = field(default_factory=dict)

    @property
    def states_confidence(self) -> bool:
        """Whether the tuned model ends each of its replies with its confidence, unasked."""
        return self.writes and not self.activated

    @property
    def keeps_replies(self) -> bool:
        """Whether the replies after tuning are, by construction, the very ones from before."""
        return self.prompt.is_own or not self.writes

    @property
    def is_verifier(self) -> bool:
        """Whether it rates each sentence at its last token, and a reply by its sentences."""
        return self.parts == "sentences"

    def levels(self, encoder: ChatEncoder) -> LevelTree:
        """The tokens of the prompt's scale."""
        return LevelTree(encoder, get_scale(self.prompt.scale), cued=not self.is_verifier)

    def invocation(self, levels: LevelTree) -> list[int]:
        """The tokens that switch the adapter on. A plain one has none."""
        return invocation(self.prompt, levels) if self.activated else []

    def encode(self, record: Mapping[str, Any], levels: LevelTree) -> LabelledRow:
        """The tokens of a record that has a reply, with those of its parts."""
        if self.is_verifier:
            return encode_sentences(record, self.prompt, levels.encoder)
        return encode_row(record, self.prompt, levels.encoder, levels, self.parts == "fields")
