"""The paper's model: asked under our prompt, it ends each of its answers with `Confidence: 80%`."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from conftuner_trl.calibration.replies import Rate, ReplyCalibration, fit_reply_calibration
from conftuner_trl.kinds.spec import Spec
from conftuner_trl.prompting.levels import LevelTree
from conftuner_trl.rows.encoding import EncodedReply, encode_answer
from conftuner_trl.rows.layout import takes_line
from conftuner_trl.rows.row import LabelledRow
from conftuner_trl.rows.targets import RowTargets
from conftuner_trl.teacher.estimates import RIDGE
from conftuner_trl.teacher.probe_init import MarkedRow, start_as_probes
from conftuner_trl.teacher.study import Study
from conftuner_trl.teacher.targets import reply_targets


class PaperSpec(Spec):
    """A row has one slot, after the cue. The adapter acts on every token, or if `activated` from the cue on."""

    def encode_reply(self, record: Mapping[str, Any], levels: LevelTree) -> EncodedReply:
        """The answer and a line break."""
        return encode_answer(record, self.prompt, levels.encoder), ()

    def teach(self, study: Study) -> list[RowTargets]:
        """From a probe and the answer's log-probabilities."""
        return reply_targets(study, RIDGE, log_scale=False)

    def start_adapter(self, study: Study, targets: Sequence[RowTargets], layers: dict[str, Any]) -> dict[str, Tensor]:
        """As probes around the cue, which stay quiet on the answer, and at its end if no line is to follow."""
        marked = []
        for row, layout, found in zip(study.rows, study.layouts, targets, strict=True):
            root, *later = layout.forks[0]
            closing = root - len(study.levels.cue)  # the token that closes the reply
            by_kind = {"root": [root], "later": [*later[:1], *later[1:][-1:]], "cue": list(range(closing + 1, root))}
            by_kind |= self.places_before_cue(closing)
            places = [place for places in by_kind.values() for place in places]
            kinds = [kind for kind, places in by_kind.items() for _ in places]
            quiet = () if self.activated else range(len(row.prompt_ids) - 1, closing - takes_line(row, study.levels))
            fields = dict(zip((slot[()] for slot in layout.slots[1:]), found.probabilities[1:], strict=True))
            marked.append(MarkedRow(layout.tree, found.probabilities[:1], places, kinds, quiet, fields))
        return start_as_probes(study, marked, layers)

    def places_before_cue(self, closing: int) -> dict[str, list[int]]:
        """Those at the reply's end that are probed, by kind. An activated LoRA sees none."""
        return {} if self.activated else {"break": [closing], "last": [closing - 1]}

    def calibrate(
        self, rows: Sequence[LabelledRow], targets: Sequence[RowTargets], rate: Rate, levels: LevelTree
    ) -> ReplyCalibration:
        """On the level and the answer's log-probabilities."""
        return fit_reply_calibration(rows, targets, rate)
