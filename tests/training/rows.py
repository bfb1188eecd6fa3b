"""A response's rows as TraceRL defines them, with one whole forward pass of a stock model for each."""

import random
from typing import NamedTuple

import torch
from models.specimens import MASK, PAD, block_logits, canvas_logits, stock_model
from training.epochs import DECODING

B = DECODING.block_size


class Row(NamedTuple):
    # For each scored token: its index in the response, its merged step, and its log-probability or value.
    places: list
    steps: list
    scores: torch.Tensor


def with_pads(trajectories):
    """A random model hardly ever draws a pad, so put some into the responses and their tails."""
    rng = random.Random(0)
    for each in trajectories:
        for tokens, share in ((each.completion.tokens, 0.3), (each.completion.tail_tokens, 0.7)):
            tokens[:] = [PAD if rng.random() < share else token for token in tokens]
    return trajectories


def stock_value_model(folder, head):
    model = stock_model(folder)
    model.lm_head = torch.nn.Linear(head.shape[1], 1, bias=False)
    model.lm_head.weight.data = head.clone()
    return model


def read(outputs, response, places):
    if outputs.shape[-1] == 1:
        return outputs[places, 0]
    return (outputs / DECODING.temperature).log_softmax(-1)[places, [response[i] for i in places]]


def merged(steps, shrink):
    distinct = sorted(set(steps))
    return [distinct.index(step) // shrink for step in steps]


def canvas_trainable(completion, cfg):
    response = completion.tokens + completion.tail_tokens
    pads = [i for i, token in enumerate(response) if token == PAD][: cfg.post_num]
    return pads + [i for i, token in enumerate(completion.tokens) if token != PAD]


def canvas_row(model, prompt, response, hidden, scored):
    seen = [MASK if i in hidden else token for i, token in enumerate(response)]
    return read(canvas_logits(model, prompt, seen, DECODING), response, scored)


def block_row(model, prompt, response, hidden, candidates, cfg):
    """The scored tokens among `candidates`. Each sees clean earlier blocks, and its own block with masks."""
    pads = [i for i in candidates if response[i] == PAD][: cfg.post_num]
    scored, scores = pads + [i for i in candidates if response[i] != PAD], []
    for i in scored:
        own = [j for j in hidden if (len(prompt) + j) // B == (len(prompt) + i) // B]
        seen = [MASK if j in own else token for j, token in enumerate(response)]
        scores.append(read(block_logits(model, prompt + seen, B)[len(prompt) :], response, [i]))
    return scored, torch.cat(scores) if scored else None


def trace_rows(model, trajectory, cfg):
    prompt, completion = trajectory.prompt_ids, trajectory.completion
    response = completion.tokens + completion.tail_tokens
    steps = completion.step_map + completion.tail_step_map
    if model.own_type == "llama":
        places = list(range(len(response)))
        outputs = model(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 :]
        yield Row(places, places, read(outputs, response, places))
    elif model.own_type == "sdar":
        blocks, rounds = [(len(prompt) + i) // B for i in range(len(response))], []
        for block in sorted(set(blocks)):
            rounds += merged(
                [step for step, at in zip(steps, blocks, strict=True) if at == block], cfg.shrink
            )
        for r in range(B):
            hidden = [i for i in range(len(response)) if rounds[i] >= r]
            in_round = [i for i in range(len(completion.tokens)) if rounds[i] == r]
            scored, scores = block_row(model, prompt, response, hidden, in_round, cfg)
            if scored:
                yield Row(scored, [(blocks[i], r) for i in scored], scores)
    else:
        steps = merged(steps, cfg.shrink)
        for t in sorted(set(steps)):
            if scored := [i for i in canvas_trainable(completion, cfg) if steps[i] == t]:
                hidden = [i for i, step in enumerate(steps) if step >= t]
                yield Row(scored, [t] * len(scored), canvas_row(model, prompt, response, hidden, scored))


def response_scores(model, trajectory, cfg):
    return torch.cat([row.scores for row in trace_rows(model, trajectory, cfg)])


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: weight.grad for name, weight in model.named_parameters()}
