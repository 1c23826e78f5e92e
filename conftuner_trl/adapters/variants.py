"""Two variants: a model that ends each answer with `Confidence: 80%`, and a rater, which is asked afterwards."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor

from conftuner_trl.adapters.spec import Spec
from conftuner_trl.evaluation.calibration import Rate, ReplyCalibration, fit_reply_calibration
from conftuner_trl.prompting.levels import LevelTree
from conftuner_trl.rows.encoding import EncodedReply, encode_answer, encode_fields
from conftuner_trl.rows.layout import takes_line
from conftuner_trl.rows.origins import Origin
from conftuner_trl.rows.row import LabelledRow
from conftuner_trl.rows.targets import RowTargets
from conftuner_trl.teacher.estimates import RIDGE
from conftuner_trl.teacher.probe_init import MarkedRow, start_as_probes
from conftuner_trl.teacher.study import Study
from conftuner_trl.teacher.targets import reply_targets
from conftuner_trl.wings import find

_RIDGE = 1.0
_SMALL_TALK_END_WEIGHT = 8


class StatingSpec(Spec):
    """States one confidence, after `Confidence: `. The adapter acts on every token, or if `activated` from that cue."""

    def encode_reply(self, record: Mapping[str, Any], levels: LevelTree) -> EncodedReply:
        """The answer's tokens, ending with the line break before the cue. This variant rates no parts."""
        return encode_answer(record, self.prompt, levels.encoder), ()

    def teach(self, study: Study) -> list[RowTargets]:
        """Each row's targets, from a teacher that combines a hidden-state probe with the answer's log-probabilities."""
        return reply_targets(study, RIDGE, log_scale=False)

    def start_adapter(self, study: Study, targets: Sequence[RowTargets], layers: dict[str, Any]) -> dict[str, Tensor]:
        """Start the adapter from linear probes that predict correctness at and around the `Confidence:` position.

        They are fitted to be *quiet*, with an output near zero, on the answer's tokens, so that the answer doesn't
        change. That includes the last token of JSON, a tool call or small talk, which no confidence line may follow.
        """
        marked = []
        for row, layout, found in zip(study.rows, study.layouts, targets, strict=True):
            root, *later = layout.forks[0]
            closing = root - len(study.levels.cue)  # the token that closes the reply
            by_type = {"root": [root], "later": [*later[:1], *later[1:][-1:]], "cue": list(range(closing + 1, root))}
            by_type |= self.places_before_cue(closing)
            places = [place for places in by_type.values() for place in places]
            position_types = [name for name, places in by_type.items() for _ in places]
            fields = dict(zip((slot[()] for slot in layout.confidences[1:]), found.probabilities[1:], strict=True))
            quiet = () if self.activated else _quiet_positions(row, closing, study.levels)
            estimates, is_rated = found.probabilities[:1], row.origin.is_rated
            marked.append(MarkedRow(layout.tree, estimates, places, position_types, quiet, fields, is_probed=is_rated))
        return start_as_probes(study, marked, layers)

    def places_before_cue(self, closing: int) -> dict[str, list[int]]:
        """The probed positions at the reply's end, by position type. Empty if `activated`: the adapter is off there."""
        return {} if self.activated else {"break": [closing], "last": [closing - 1]}

    def calibrate(
        self, rows: Sequence[LabelledRow], targets: Sequence[RowTargets], rate: Rate, levels: LevelTree
    ) -> ReplyCalibration:
        """Fit `calibrated` on the tuned model's confidence level and the answer's log-probabilities."""
        return fit_reply_calibration(rows, targets, rate)


class RaterSpec(StatingSpec):
    """Rates a finished reply, and optionally each of its JSON fields. The adapter acts from the reply's end token."""

    fixed_keys: ClassVar[Mapping[str, Any]] = {"preserve_answers": True, "answer_loss_weight": 0.0}
    fixed_because = "With own_prompt, the answer is left untrained"

    def invocation(self, levels: LevelTree) -> list[int]:
        """The tokens that switch the adapter on: the end token, which no user's text can spell, and then the cue."""
        return [levels.tokenizer.eos_token_id, *levels.cue]

    def encode_reply(self, record: Mapping[str, Any], levels: LevelTree) -> EncodedReply:
        """The reply's tokens with the end token, and its JSON fields if those are rated."""
        answer = encode_answer(record, self.prompt, levels.encoder)
        return answer, encode_fields(record, answer[:-1], levels) if self.parts == "fields" else ()

    def teach(self, study: Study) -> list[RowTargets]:
        """Each row's targets. The teacher takes log-probabilities on a log scale, as an easy reply's are all near 0."""
        return reply_targets(study, _RIDGE, log_scale=True)

    def places_before_cue(self, closing: int) -> dict[str, list[int]]:
        """The one probed position before the cue: the reply's end token, whose position type is `break`."""
        return {"break": [closing]}


def _quiet_positions(row: LabelledRow, closing: int, levels: LevelTree) -> list[int]:
    """Where the adapter must change nothing: along the reply, and at its end if no confidence line is to follow."""
    along, end = list(range(len(row.prompt_ids) - 1, closing - 1)), closing - 1
    if row.origin is Origin.SMALL_TALK:  # only the kind of message tells its end from an answer's, so that counts more
        return along + [end] * _SMALL_TALK_END_WEIGHT
    return along if takes_line(row, levels) or row.origin is Origin.PRESERVED else [*along, end]


def variant_of(own_prompt: bool, rated_parts: str | None) -> type[Spec]:
    """The `Spec` subclass for these values of the config keys `own_prompt` and `rated_parts`."""
    if rated_parts == "sentences":
        return find("traffic.verifier.spec:VerifierSpec", "A verifier")
    return RaterSpec if own_prompt else StatingSpec
