"""Tell whether an engine serves the model that was tuned. One that doesn't would misstate confidences with no error."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np
from scipy.special import logit, softmax

from conftuner_trl.adapters.rater import Rater
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.hub.checks import Check, read_checks
from conftuner_trl.hub.confident_model import ConfidentModel
from conftuner_trl.traffic.serving.served import ServedModel, upstream_errors

logger = logging.getLogger(__name__)
# The mean difference in log-odds that is allowed between the stored ratings and an engine's.
TOLERANCE = 0.25
_EDGE = 0.01
# Two runs of one engine on one prompt differ by less than this share of their probability.
_ROUNDING = 0.05


def check_upstream(model: ConfidentModel, tolerance: float | None) -> None:
    """Refuse an upstream that doesn't give the model's stored ratings. Without any, the model is loaded to get them."""
    checks, served = read_checks(model.name) or model.checks(model.local), model.served.repeatable()
    model.local.unload()
    check_setup(served, model.rater, checks)
    shift = check_ratings(replace(model.rater, model=served), checks, TOLERANCE if tolerance is None else tolerance)
    logger.info(f"The upstream gives the model's own ratings, to within {shift:.3f} in log-odds.")


def own_checks(model: ConfidentModel) -> list[Check]:
    """The upstream's own ratings, for a model that is being calibrated to it."""
    checks = model.checks(served := model.served.repeatable())
    check_setup(served, model.rater, checks)
    return checks


def check_setup(served: ServedModel, rater: Rater, checks: Sequence[Check]) -> None:
    """Refuse an engine with another chat template, or one that lets an activated LoRA act before its invocation."""
    # A verifier sends the engine tokens, so the engine's own template plays no part.
    for check in checks[:2] if rater.spec.can_write else ():
        messages = rater.spec.prompt.messages(check.record())
        ours = served.encoder.prompt(messages)
        with upstream_errors():
            theirs = served.reply_to(messages, 1)["usage"]["prompt_tokens"]
        if theirs != len(ours):
            raise ConfTunerError(
                f"The upstream makes {theirs} tokens of a conversation that was {len(ours)} in training, so it has "
                "another chat template or base model. Give it the chat_template.jinja in the model's folder."
            )
    if served.engine.is_activated:
        # The end of the cue invokes nothing, and is where an adapter that is always on acts most.
        levels = rater.levels
        prompt = [*rater.encode(checks[0].record()).answer_ids, *levels.cue[2:]]
        on, off = (softmax(served.choice_logits(prompt, levels.children[()], adapter)) for adapter in (True, False))
        if np.abs(on - off).sum() / 2 > _ROUNDING:
            raise ConfTunerError(
                "This adapter is an activated LoRA, and the upstream applies it to every token. Serve it embedded, or "
                "through llama.cpp."
            )


def check_ratings(rater: Rater, checks: Sequence[Check], tolerance: float) -> float:
    """Refuse a model that rates the stored conversations otherwise. Returns the mean difference in log-odds."""
    found = rater.model.tuned_levels([rater.encode(check.record()) for check in checks], rater.levels)
    pairs = [[check.mean_level, levels["mean"][0]] for check, levels in zip(checks, found, strict=True)]
    shift = fmean(abs(got - expected) for expected, got in logit(np.clip(pairs, _EDGE, 1 - _EDGE)))
    if not shift <= tolerance:
        expected, got = max(pairs, key=lambda pair: abs(pair[0] - pair[1]))
        raise ConfTunerError(
            f"The upstream doesn't give this model's ratings: on {len(checks)} stored prompts they differ by "
            f"{shift:.2f} in log-odds, where --tolerance is {tolerance:g}, and one is {got:.0%} in place of "
            f"{expected:.0%}. Check its base model and its adapter. If they are right and only quantised, run "
            "`conftuner calibrate --upstream`."
        )
    return shift
