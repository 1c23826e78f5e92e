"""The three kinds of model that are trained: the paper's, a rater and a verifier. Each is one subclass of `Spec`."""

from conftuner_trl.kinds.paper import PaperSpec
from conftuner_trl.kinds.rater import RaterSpec
from conftuner_trl.kinds.spec import Spec
from conftuner_trl.kinds.verifier import VerifierSpec


def kind_of(own_prompt: bool, rated_parts: str | None) -> type[Spec]:
    """The kind that those two keys choose."""
    return VerifierSpec if rated_parts == "sentences" else RaterSpec if own_prompt else PaperSpec
