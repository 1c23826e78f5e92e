"""A rater: the base model replies under an application's own prompt, and is then asked for its confidence."""

from collections.abc import Mapping
from typing import Any, ClassVar

from conftuner_trl.kinds.paper import PaperSpec
from conftuner_trl.prompting.levels import LevelTree
from conftuner_trl.rows.encoding import EncodedReply, encode_answer, encode_fields
from conftuner_trl.rows.targets import RowTargets
from conftuner_trl.teacher.study import Study
from conftuner_trl.teacher.targets import reply_targets

_RIDGE = 1.0


class RaterSpec(PaperSpec):
    """A row has a slot after the cue, and one for each field of a JSON reply. The adapter starts at the end token."""

    fixed_keys: ClassVar[Mapping[str, Any]] = {"preserve_answers": True, "answer_loss_weight": 0.0}
    fixed_because = "With own_prompt, the answer is left untrained"

    def invocation(self, levels: LevelTree) -> list[int]:
        """The cue, after the end token, which no user's text can spell."""
        return [levels.tokenizer.eos_token_id, *levels.cue]

    def encode_reply(self, record: Mapping[str, Any], levels: LevelTree) -> EncodedReply:
        """The reply and the end token."""
        answer = encode_answer(record, self.prompt, levels.encoder)
        return answer, encode_fields(record, answer[:-1], levels) if self.parts == "fields" else ()

    def teach(self, study: Study) -> list[RowTargets]:
        """With log-probabilities on a log scale, because a short or easy reply has nearly all of them close to 0."""
        return reply_targets(study, _RIDGE, log_scale=True)

    def places_before_cue(self, closing: int) -> dict[str, list[int]]:
        """The end token."""
        return {"break": [closing]}
