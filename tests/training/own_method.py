"""A user's file, which uses all that the interfaces offer."""

import rlx


def fading(group, rate=0.9):
    mean = sum(group.epoch_rewards) / len(group.epoch_rewards)
    pairs = zip(group.rewards, group.completions, strict=True)
    return [[(reward - mean) * rate**at for at in range(len(done.tokens))] for reward, done in pairs]


def fixed_views(response, rng):
    """Two that reach past the stop token, of which one hides part of the prompt."""
    canvas = range(response.decoding.max_new_tokens)
    return [
        rlx.View(hidden=canvas[::2], scored=canvas[::4], weight=0.5, hidden_prompt=[1]),
        rlx.View(hidden=canvas[1:], scored=canvas[1:][::-1], weight=2),
    ]


@rlx.loss_function(needs=["reference_logprobs", "entropy"])
def pooled(batch, beta=0.1):
    """No sum over tokens or views."""
    drift = batch.mean(batch.view_weight * (batch.logprobs - batch.reference_logprobs), over="response")
    ratio = batch.mean(batch.logprobs - batch.old_logprobs, over="response").exp()
    return drift.square() - ratio * batch.advantages - beta * batch.entropy, {"drift": drift}


def reinforce(batch):
    return -batch.view_weight * batch.advantages * batch.logprobs
