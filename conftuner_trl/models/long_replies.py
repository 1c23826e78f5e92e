"""Go on with replies that a lower limit cut short, without writing their starts again."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from conftuner_trl.engine.decoding import Continuation
from conftuner_trl.engine.sampling import Sampler

# From prompts, a limit and any sampler to their continuations, in any order.
Write = Callable[[list[list[int]], int, Sampler | None], Iterator[Continuation]]


def continued(
    prompts: Sequence[list[int]],
    begun: Sequence[Continuation],
    limit: int,
    write: Write,
    sampler: Sampler | None,
    has_ended: Callable[[list[int]], bool],
) -> Iterator[Continuation]:
    """Yield each reply once it `has_ended` or has met the `limit`. A begun one goes on to twice its length at a time.

    Those of the `begun` replies that haven't ended are all of one length, which may be 0. Each one's `index` is that of
    its prompt and of its seed in the `sampler`.
    """

    def is_done(row: Continuation) -> bool:
        return bool(row.tokens) and (len(row.tokens) >= limit or has_ended(row.tokens))

    yield from filter(is_done, begun)
    going = [row for row in begun if not is_done(row)]
    while rows := going:
        going, length = [], len(rows[0].tokens)
        texts, more = [prompts[row.index] + row.tokens for row in rows], min(length or limit, limit - length)
        draws = sampler and replace(sampler, seeds=[sampler.seeds[row.index] for row in rows], drawn=length)
        for new in write(texts, more, draws):
            old = rows[new.index]
            row = Continuation(old.index, old.tokens + new.tokens, old.logprobs + new.logprobs)
            if is_done(row):
                yield row
            else:
                going.append(row)
