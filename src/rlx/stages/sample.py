"""Draws each agent's completions at every node of a turn, for training, for pairs or for evaluation."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rlx.config.sources import rival_role
from rlx.config.team import Agent
from rlx.data.task import Task
from rlx.models.prompts import encode_prompt
from rlx.models.tokenizer import decode
from rlx.plan import Stage, Unit
from rlx.sampling.decoding import Decoding
from rlx.seeds import derive_seed
from rlx.serving.sampler import Sampler
from rlx.stages.context import Context
from rlx.stages.parts import Part, work_in_parts
from rlx.stages.tasks import as_seen_by, read_tasks
from rlx.trajectory import Trajectory
from rlx.tree import Node, grouped, next_nodes


@dataclass(frozen=True)
class Speaker:
    """The model that answers for one agent."""

    index: int
    agent: Agent
    role: str
    sampler: Sampler | None


def sample(ctx: Context, units: Sequence[Unit]) -> None:
    models = [_model(ctx, units[0].stage, agent) for agent in ctx.agents]
    drivers = ctx.residents.drivers([weights for _, weights in models])
    speakers = [
        Speaker(index, agent, role, ctx.residents.sampler(role, agent, weights, ctx.world.rank in drivers))
        for index, (agent, (role, weights)) in enumerate(zip(ctx.agents, models, strict=True))
    ]
    work_in_parts(ctx, units, drivers, lambda part: _sample_part(ctx, speakers, part))


def _model(ctx: Context, stage: Stage, agent: Agent) -> tuple[str, Path]:
    assert stage.weights is not None
    if stage.purpose == "rival" and (role := rival_role(agent)) in ctx.sources:
        return role, ctx.source(role)
    return agent.name, ctx.model(stage.weights, agent)


def _sample_part(ctx: Context, speakers: Sequence[Speaker], part: Part) -> list[Trajectory]:
    stage = part.unit.stage
    tasks = read_tasks(ctx, stage, part.tasks)
    variants: Sequence[str | None] = ctx.cfg.variants() if stage.evaluates else [None]
    if stage.turn:
        nodes = next_nodes(part.earlier(ctx), stage.turn)
    else:
        nodes = [Node(*key, variant) for key in part.tasks for variant in variants]

    # By node, so that a shard's order does not depend on how it was divided.
    found: list[list[Trajectory]] = [[] for _ in nodes]
    for speaker in speakers:
        ctx.residents.rest(but=speaker.sampler)
        decodings = ctx.cfg.eval_decodings(speaker.agent)
        for variant, places in grouped(range(len(nodes)), lambda place: nodes[place].variant).items():
            asked = [(nodes[place], tasks[nodes[place].dataset, nodes[place].task]) for place in places]
            decoding = decodings[variant] if variant else speaker.agent.decoding
            for place, group in zip(places, _groups(ctx, stage, speaker, decoding, asked), strict=True):
                found[place] += group
    return [item for node in found for item in node]


def _groups(
    ctx: Context, stage: Stage, speaker: Speaker, decoding: Decoding, asked: Sequence[tuple[Node, Task]]
) -> list[list[Trajectory]]:
    cfg, agent, tokenizer = ctx.cfg, speaker.agent, ctx.tokenizer(speaker.role)
    assert speaker.sampler and stage.weights is not None
    # An evaluation follows each of its first samples through the turns, and does not branch.
    size = 1 if stage.evaluates and stage.turn else cfg.group_size(stage.purpose)
    prompts = [
        encode_prompt(
            tokenizer, agent.model.prompt, as_seen_by(agent, ctx.agents, task), node.history(speaker.index)
        )
        for node, task in asked
    ]
    completions = speaker.sampler.generate(
        [prompt for prompt in prompts for _ in range(size)],
        decoding,
        seeds=[
            derive_seed(cfg.seed, decoding.seed, *_place(stage, node, speaker.index, number))
            for node, _ in asked
            for number in range(size)
        ],
        concurrency=cfg.rollout.concurrency,
    )
    texts = [tokenizer.decode(prompt) for prompt in prompts]
    return [
        [
            Trajectory(
                task=node.task,
                task_id=str(task.id),
                dataset=node.dataset,
                variant=node.variant,
                agent=speaker.index,
                turn=stage.turn,
                parent=node.parent,
                sample=number,
                prompt_ids=prompts[place],
                completion=completion,
                versions=[stage.weights] * len(completion.tokens),
                prompt=texts[place],
                text=decode(tokenizer, completion),
            )
            for number, completion in enumerate(completions[place * size : (place + 1) * size])
        ]
        for place, (node, task) in enumerate(asked)
    ]


def _place(stage: Stage, node: Node, agent: int, number: int) -> list[int | str]:
    """Names one sample among all of a run's, to key its randomness."""
    purpose = "" if stage.evaluates else stage.purpose
    branch: list[int | str] = [purpose, node.dataset or "", agent, stage.turn, node.parent or 0]
    return [stage.epoch, node.variant or "", node.task, number, *(branch if any(branch) else [])]
