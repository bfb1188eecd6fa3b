"""Direct preference optimisation, for one agent (DPO) or a team (MADPO) of any families."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import replace

from rlx.algorithms.method import Method
from rlx.algorithms.pairs import Choice, Pair
from rlx.algorithms.random_order import fill_last_block, random_steps
from rlx.algorithms.ranking import Learner, learn_ranking
from rlx.algorithms.replay import Prompted
from rlx.errors import RlxError
from rlx.models.checkpoint import Checkpoint
from rlx.sampling.decoding import Decoding
from rlx.seeds import derive_seed
from rlx.training.examples import Viewed
from rlx.training.loop import Metrics, StepLoop
from rlx.training.scorer import Scorer
from rlx.training.trainer import Trainer
from rlx.trajectory import Completion
from rlx.tree import split_evenly


def update_dpo(
    trainers: Sequence[Trainer],
    pairs: Sequence[Pair],
    decodings: Sequence[Decoding],
    loop: StepLoop,
    *,
    seed: int,
    references: Sequence[Scorer] | None,
) -> Metrics:
    """Collective. One epoch, which uses each pair once in each pass. With no pairs it changes nothing.

    `references` are the agents' frozen starting models, given exactly if `preferences.reference` is set.
    """
    cfg = trainers[0].cfg
    if cfg.preferences.reference != (references is not None):
        raise ValueError("Reference models must be given if, and only if, preferences.reference is set.")
    if sizes := {len(pair.choices) for pair in pairs} - {len(trainers)}:
        raise RlxError(
            f"A pair has responses for {sizes.pop()} agents, and there are {len(trainers)}. "
            "Pairs from a dataset are for one agent: use trainer=dpo."
        )
    frozen: Sequence[Scorer | None] = references or [None] * len(trainers)
    learners = [
        _learner(
            *own, [pair.choices[agent] for pair in pairs] * cfg.passes, derive_seed(seed, "masks", agent)
        )
        for agent, own in enumerate(zip(trainers, decodings, frozen, strict=True))
    ]
    order = random.Random(derive_seed(seed, "batches")).sample(range(len(pairs)), len(pairs))
    batches = split_evenly(order, min(cfg.steps_per_epoch, len(pairs)))
    # A pair has another number in each pass, and so other masks.
    batches = [
        [each + done * len(pairs) for each in batch] for done in range(cfg.passes) for batch in batches
    ]
    return learn_ranking(learners, batches, cfg.preferences.beta, loop)


def _learner(
    trainer: Trainer, decoding: Decoding, reference: Scorer | None, choices: Sequence[Choice], seed: int
) -> Learner:
    if trainer.cfg.preferences.source == "dataset" or not trainer.cfg.tempered:
        # Where nothing was sampled, the sampling temperature has no bearing on the texts.
        decoding = replace(decoding, temperature=1.0)
    family = trainer.checkpoint.family
    if trainer.cfg.masking == "vrpo" and family.is_diffusion:
        return _on_elbos(trainer, decoding, reference, choices, seed)
    # A sampler commits its surest tokens first, so a trace outscores a random order whatever the text.
    as_given = not family.is_diffusion or all(
        choice.winner.step_map and choice.loser.step_map for choice in choices
    )

    def sides(number: int) -> tuple[Prompted, Prompted]:
        choice = choices[number]
        winner, loser = choice.winner, choice.loser
        if not as_given:
            winner, loser = _in_one_order(choice, trainer.checkpoint, decoding, derive_seed(seed, number))
        return (choice.prompt_ids, winner), (choice.prompt_ids, loser)

    shrink = trainer.cfg.shrink if as_given else 1
    return Learner(trainer=trainer, decoding=decoding, sides=sides, shrink=shrink, reference=reference)


def _on_elbos(
    trainer: Trainer, decoding: Decoding, reference: Scorer | None, choices: Sequence[Choice], seed: int
) -> Learner:
    """VRPO. The reference scores the same examples as the policy, so most of their masks' noise cancels."""
    method = Method(trainer.cfg, trainer.checkpoint.family, trainer.checkpoint.own_stop_ids)

    def sides(number: int) -> tuple[Prompted, Prompted]:
        choice = choices[number]
        return (choice.prompt_ids, choice.winner), (choice.prompt_ids, choice.loser)

    def views(responses: Sequence[Prompted], number: int) -> Iterable[Viewed]:
        return method.views_of(responses, decoding, derive_seed(seed, number))

    return Learner(trainer=trainer, decoding=decoding, sides=sides, views=views, reference=reference)


def _in_one_order(choice: Choice, checkpoint: Checkpoint, decoding: Decoding, seed: int) -> list[Completion]:
    """The winner and the loser, with each position revealed at the same random step in both."""
    family, stop_ids = checkpoint.family, checkpoint.stop_ids(decoding)
    texts = [
        # What was cut off has no known continuation, so the rest of its block stays masked.
        fill_last_block(family, choice.prompt_ids, tokens, decoding.block_size)
        if tokens and tokens[-1] in stop_ids
        else tokens
        for tokens in (choice.winner.tokens, choice.loser.tokens)
    ]
    steps = random_steps(family, max(map(len, texts)), decoding.block_size, random.Random(seed))
    return [Completion(tokens=tokens, step_map=steps[: len(tokens)]) for tokens in texts]
