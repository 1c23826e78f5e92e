"""Have a model say which answer its reply gave, where no rule can tell."""

from collections.abc import Sequence
from dataclasses import dataclass

from conftuner_trl.grading.candidates import Candidates
from conftuner_trl.models.local import LocalModel
from conftuner_trl.prompting.prompts import Prompt
from conftuner_trl.prompting.replies import parse_reply
from conftuner_trl.records import Record


@dataclass(frozen=True)
class ModelClarifier:
    """Continues each reply with its lead-in, and takes the candidate that the model finds likeliest after that.

    The model sees the conversation and the reply, and never what is accepted.
    """

    model: LocalModel
    prompt: Prompt

    def __call__(self, records: Sequence[Record], candidates: Sequence[Candidates]) -> list[str]:
        """For each record, the text of the candidate that was chosen."""
        encoder, queries = self.model.encoder, []
        for record, found in zip(records, candidates, strict=True):
            body = parse_reply(record["response"] or "", self.prompt.scale).body
            reply = encoder.body(body, record.get("response_ids")) + encoder.text(f"\n{found.lead_in}", after="0")
            endings = [encoder.text(text, after="is") for text in found.answers]
            queries.append((encoder.prompt(self.prompt.messages(record)) + reply, endings))
        chosen = self.model.likeliest(queries)
        return [list(found.answers)[i] for found, i in zip(candidates, chosen, strict=True)]
