"""The joint reward model: a backbone of any family under a scalar head, which reads a whole joint action."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import replace

from rlx.algorithms.pairs import Pair
from rlx.algorithms.ranking import Learner, learn_ranking, response_scores
from rlx.algorithms.replay import Prompted, replayed
from rlx.errors import RlxError
from rlx.models.config import LoraConfig
from rlx.models.tokenizer import Tokenizer
from rlx.sampling.decoding import Decoding
from rlx.seeds import derive_seed
from rlx.training.config import TrainerConfig
from rlx.training.loop import Metrics, StepLoop
from rlx.training.preference_config import PreferenceConfig
from rlx.training.scorer import Scorer
from rlx.training.trainer import Trainer
from rlx.trajectory import Completion, Grade, Trajectory
from rlx.tree import actions_of


def reward_model_settings(cfg: TrainerConfig) -> TrainerConfig:
    """For `Trainer(..., scalar_head=True, freeze_backbone=cfg.preferences.reward_model.freeze_backbone)`."""
    own = cfg.preferences.reward_model
    return replace(cfg, lr=own.lr, lora=LoraConfig() if own.freeze_backbone else cfg.lora)


def fit(
    model: Trainer,
    tokenizer: Tokenizer,
    agent_names: Sequence[str],
    pairs: Sequence[Pair],
    cfg: PreferenceConfig,
    loop: StepLoop,
    *,
    seed: int,
) -> Metrics:
    """Collective. Teach `model` to score winners above losers. With no pairs it takes no step."""

    def sides(number: int) -> tuple[Prompted, Prompted]:
        choices = pairs[number].choices
        winner = _joint_text(agent_names, [(each.prompt, each.winner_text) for each in choices])
        loser = _joint_text(agent_names, [(each.prompt, each.loser_text) for each in choices])
        return _encode(model, tokenizer, winner), _encode(model, tokenizer, loser)

    batches, size = [], cfg.reward_model.batch_size
    for number in range(cfg.reward_model.passes):
        order = random.Random(derive_seed(seed, "batches", number)).sample(range(len(pairs)), len(pairs))
        batches += [order[start : start + size] for start in range(0, len(order), size)]
    metrics = learn_ranking(
        [Learner(trainer=model, decoding=_reading(model), sides=sides)], batches, 1.0, loop
    )
    return {name: value for name, value in metrics.items() if "/" not in name}


def score(
    model: Scorer, tokenizer: Tokenizer, agent_names: Sequence[str], trajectories: Sequence[Trajectory]
) -> list[Trajectory]:
    """Collective. Copies, in the same order, whose reward is the model's score for their joint action."""
    texts = {
        (parts[0].task, parts[0].turn, parts[0].joint): _joint_text(
            agent_names, [(part.prompt, part.text) for part in parts]
        )
        for parts in actions_of(trajectories)
    }
    # Equal texts must get equal scores, or normalising a group would turn rounding into advantages.
    distinct, decoding = list(dict.fromkeys(texts.values())), _reading(model)
    examples = replayed(model, [_encode(model, tokenizer, text) for text in distinct], decoding)
    scores = dict(
        zip(distinct, response_scores(model, examples, decoding, len(distinct)).tolist(), strict=True)
    )
    return [
        replace(each, grade=_regraded(each.grade, scores[texts[each.task, each.turn, each.joint]]))
        for each in trajectories
    ]


def _regraded(grade: Grade | None, reward: float) -> Grade:
    if grade is None or grade.verdict == "grader_error":
        # The grader's failure no longer matters, and its verdict would keep the response out of training.
        return Grade(reward=reward, correct=False, verdict="wrong")
    return replace(grade, reward=reward)


def _joint_text(agent_names: Sequence[str], parts: Iterable[tuple[str, str]]) -> str:
    return "".join(
        f"[{name} prompt]\n{prompt}\n[{name} response]\n{response}\n"
        for name, (prompt, response) in zip(agent_names, parts, strict=True)
    )


def _encode(model: Scorer, tokenizer: Tokenizer, text: str) -> Prompted:
    """The head reads the output that would predict the token after `text`, which never sees that token."""
    ids = tokenizer.encode(text)
    limit = model.checkpoint.backbone_config.get("max_position_embeddings")
    if limit is not None and len(ids) >= limit:
        raise RlxError(
            f"A joint action's prompts and responses have {len(ids)} tokens, and the reward model can read "
            f"{limit - 1}. Lower model.max_prompt_tokens or decoding.max_new_tokens, or set "
            "trainer.preferences.reward_model.path to a model with a longer context."
        )
    return ids, Completion(tokens=[0], step_map=[0])


def _reading(model: Scorer) -> Decoding:
    """A full-attention model gets a canvas of one mask, and a block model masks to the end of its block."""
    return Decoding(max_new_tokens=1, block_size=model.checkpoint.own_block_size)
