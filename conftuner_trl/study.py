"""One pass of the starting model over the training rows, which gives each row its targets."""

from collections.abc import Sequence
from typing import Any

import torch
from accelerate import PartialState
from torch import Tensor
from tqdm.auto import tqdm

from .collator import LabelledRow
from .distributed import spread
from .encoding import stop_tokens
from .engine.frozen import Runner
from .engine.packing import PREFILL_TOKENS, batches
from .objective import TOP_TOKENS, Objective
from .teacher import estimate

# Where in the stack of layers a probe best tells right answers from wrong ones.
_PROBED_DEPTHS = (0.53, 0.67)


def study(runner: Runner, objective: Objective, rows: Sequence[LabelledRow]) -> list[dict[str, Any]]:
    """For each row, the fields of its `Target`."""
    runner.model.eval()
    seen = spread(lambda part: _observe(runner, objective, part), rows)
    numbers = {prompt: i for i, prompt in enumerate(dict.fromkeys(row.prompt_ids for row in rows))}
    probabilities = estimate(
        torch.stack([row["hidden"] for row in seen]),
        torch.stack([row["statistics"] for row in seen]),
        torch.tensor([float(row.correct) for row in rows]),
        torch.tensor([numbers[row.prompt_ids] for row in rows]),
    )
    return [
        {"probability": probability, "tokens": found["tokens"], "logprobs": found["logprobs"]}
        for probability, found in zip(probabilities.tolist(), seen, strict=True)
    ]


def _observe(runner: Runner, objective: Objective, rows: Sequence[LabelledRow]) -> list[dict[str, Tensor]]:
    layers = sorted({max(0, round(depth * len(runner.layers)) - 1) for depth in _PROBED_DEPTHS})
    readings = [objective.reading(row).row for row in rows]
    stop = stop_tokens(objective.levels.tokenizer, runner.model)
    found: dict[int, dict[str, Tensor]] = {}
    groups = list(batches([runner.cost(row) for row in readings], PREFILL_TOKENS))
    for batch in tqdm(groups, desc="Reading the answers", disable=not PartialState().is_main_process, mininterval=1):
        # From the prompt's last token to the line break: all but the last two predict a token of the answer.
        spans = [range(len(rows[i].prompt_ids) - 1, len(rows[i].prompt_ids) + len(rows[i].answer_ids)) for i in batch]
        observed = runner.observe([readings[i] for i in batch], [span[:-1] for span in spans], layers, spans)
        all_logprobs = observed.logits.float().log_softmax(-1).split([len(span) - 1 for span in spans])
        all_hidden = torch.cat([observed.hidden[layer] for layer in layers], 1).split([len(span) for span in spans])
        for i, logprobs, hidden in zip(batch, all_logprobs, all_hidden, strict=True):
            chosen = logprobs.gather(1, torch.tensor(rows[i].answer_ids, device=hidden.device)[:, None])[:-1]
            entropy = torch.special.entr(logprobs[:-1].exp()).sum()
            if objective.args.format_weight:
                # Where the model would end its reply after the answer, it should start the confidence line instead.
                ending = list({*stop, rows[i].answer_ids[-1]})
                total = logprobs[-1, ending].logsumexp(0)
                logprobs[-1, ending] = -torch.inf
                logprobs[-1, rows[i].answer_ids[-1]] = total
            likeliest = logprobs.topk(TOP_TOKENS)
            found[i] = {
                "hidden": torch.cat([hidden[-2], hidden[-1], hidden[1:].mean(0)]).cpu(),
                "statistics": torch.stack([chosen.sum(), entropy, chosen.min() if len(chosen) else entropy]).cpu(),
                "tokens": likeliest.indices.cpu(),
                "logprobs": likeliest.values.cpu(),
            }
    return [found[i] for i in range(len(rows))]
