"""How much host and GPU memory a job will take, in bytes.

`benchmarks/estimates.py` compares these with real peaks.
"""

import math
from dataclasses import dataclass, field

from rlx.config.schema import Config
from rlx.config.sources import JUDGE, REWARD_MODEL, TEACHER, VALUE
from rlx.config.team import Agent
from rlx.data.task import PUZZLES
from rlx.estimates.need import Need, in_turn
from rlx.estimates.sizes import ModelSize, Sizes, weight_bytes
from rlx.models.config import ModelConfig
from rlx.plan import plan
from rlx.rewards.config import RUN_TESTS

# What a process takes before it has any model.
_SUPERVISOR = Need(0.1e9, 0.3e9)
_GRADER = Need(0.05e9, 0.2e9)
_TORCH = Need(0.3e9, 0.8e9)
# CUDA's libraries, NCCL and the compiler's workers.
_TORCH_WITH_CUDA = Need(1e9, 5e9)
_CUDA_CONTEXT = Need(0.5e9, 2e9)
_VLLM = Need.up_to(6e9)
# A token of a sample as Python objects.
_BYTES_PER_TOKEN = 166
# What every training rank holds of it, and what its views add on the rank that runs them.
_PLANNED_BYTES_PER_TOKEN = 12
_VIEWED_BYTES_PER_TOKEN = 70
# Logits are computed 2**27 at a time, and exist about four times over in float32.
_LOGITS_AT_ONCE = 2**27
_PREFILL_TOKENS = 4096
_CANVAS_TOKENS = 16384


@dataclass(frozen=True)
class JobShape:
    nodes: int
    ranks_per_node: int
    cpus_per_rank: int
    on_gpu: bool
    # Of a resident run's ranks, those that sample while the others train.
    sampler_ranks: int = 0


@dataclass(frozen=True)
class MemoryNeed:
    # On each node.
    host: Need
    # On each GPU.
    gpu: Need


@dataclass(frozen=True)
class _RankNeed:
    # On the GPU if there is one, and otherwise on the host too.
    device: Need = field(default_factory=Need)
    host: Need = field(default_factory=Need)

    def __add__(self, other: "_RankNeed") -> "_RankNeed":
        return _RankNeed(self.device + other.device, self.host + other.host)


def estimate_memory(cfg: Config, sizes: Sizes, kind: str, shape: JobShape) -> MemoryNeed:
    """`kind` is a kind of job. An `allocation` stands for any resident run."""
    estimator = _Estimator(cfg, sizes, shape)
    rank = {
        "prepare": estimator.preparing,
        "sample": estimator.sampling_job,
        "grade": estimator.grading,
        "judge": estimator.judging_job,
        "train": estimator.training_job,
        "allocation": estimator.resident,
        "monitor": _RankNeed,
    }[kind]()
    host = _SUPERVISOR + rank.host + (Need() if shape.on_gpu else rank.device)
    return MemoryNeed(host * shape.ranks_per_node, rank.device if shape.on_gpu else Need())


def gpu_with_samplers(cfg: Config, sizes: Sizes, shape: JobShape) -> float:
    """The most that a resident rank's GPU holds, if no sampler ever leaves it."""
    estimator, trainer = _Estimator(cfg, sizes, shape), cfg.trainer
    _, samplers = estimator.sampling()
    # Training may also load the weights that drew stale samples, and a reference for a user's loss.
    copies = 1 + bool(cfg.rollout.staleness) + (trainer.keeps_reference and not trainer.needs_reference)
    return estimator.resident().device.most + copies * samplers.most


def has_unknown_needs(cfg: Config, kind: str) -> bool:
    """A user's own reward may load anything, such as a model."""
    return kind in ("grade", "allocation") and not all(term.is_built_in for term in cfg.reward.terms())


class _Estimator:
    """Each method gives what one rank needs."""

    def __init__(self, cfg: Config, sizes: Sizes, shape: JobShape) -> None:
        self.cfg, self.sizes, self.shape = cfg, sizes, shape
        self.agents = cfg.agents()
        self.stages = {stage.kind for stage in plan(cfg).stages}
        self.torch = _RankNeed(_CUDA_CONTEXT, _TORCH_WITH_CUDA) if shape.on_gpu else _RankNeed(host=_TORCH)

    @property
    def _training_ranks(self) -> int:
        return self.shape.nodes * self.shape.ranks_per_node - self.shape.sampler_ranks

    def _merged_shards(self) -> int:
        """The fewest batches in which an epoch is sampled."""
        rollout, samplers = self.cfg.rollout, self.shape.sampler_ranks or self._training_ranks
        return min(rollout.shards, samplers) if rollout.merge_shards else rollout.shards

    def preparing(self) -> _RankNeed:
        made = [agent for agent in self.agents if agent.model.path is None or agent.model.adapts]
        weights = in_turn(*(Need(2, 8) * self.sizes[agent.name].parameters for agent in made))
        return _RankNeed(host=Need.up_to(_TORCH.most) + weights)

    def sampling_job(self) -> _RankNeed:
        device, parked = self.sampling()
        # A team's samplers take turns on the GPU.
        host = in_turn(
            self._samples(self.cfg.rollout.shards) + parked * (len(self.agents) > 1), self._merging()
        )
        return self.torch + _RankNeed(device, host + self._vllm())

    def grading(self) -> _RankNeed:
        return _RankNeed(host=self._graders() + self._samples(self.cfg.rollout.shards))

    def judging_job(self) -> _RankNeed:
        samples = self._samples(self.cfg.rollout.shards)
        if JUDGE not in self.sizes:
            return _RankNeed(host=samples + _GRADER)
        return self.torch + _RankNeed(self._judging(), samples + _VLLM * self.shape.on_gpu)

    def training_job(self) -> _RankNeed:
        held = self._learners()
        return self.torch + held + _RankNeed(self._training_pass(), self._training_samples() + self._saving())

    def resident(self) -> _RankNeed:
        """Learners stay in memory while a rank samples. Samplers wait on the host while it trains."""
        sampling, parked = self.sampling()
        held, training = (self._learners(), self._training_pass()) if "train" in self.stages else _IDLE
        if not self.shape.on_gpu:
            device = held.device + in_turn(sampling, parked + training) + self._judging()
            parked = Need()
        elif self.shape.sampler_ranks:
            # Each lane has GPUs of its own.
            device = in_turn(held.device + training, sampling, self._judging())
            parked = Need.up_to(parked.most)
        else:
            device = held.device + in_turn(training, sampling, self._judging())
        # Only the first rank merges adapters.
        writing = in_turn(self._saving(), self._merging() * (1 / self.shape.ranks_per_node))
        sampled = self._samples(self._merged_shards())
        samples = in_turn(sampled, self._training_samples() * ("train" in self.stages))
        host = held.host + parked + writing + self._snapshot() + samples + self._graders() + self._vllm()
        return self.torch + _RankNeed(device, host)

    def _weights(self, model: ModelConfig, size: ModelSize) -> Need:
        return Need.exactly(size.parameters * weight_bytes(model, self.shape.on_gpu))

    def sampling(self) -> tuple[Need, Need]:
        """The device's memory while sampling, and all the samplers' weights."""
        if "sample" not in self.stages:
            return Need(), Need()
        cfg = self.cfg
        group = max(cfg.rollout.group_size * cfg.joints ** (cfg.rollout.turns - 1), cfg.eval.samples)
        tasks = max(cfg.rollout.tasks, (cfg.eval.tasks or 500) * bool(cfg.variants()))
        sequences = min(cfg.rollout.concurrency, math.ceil(tasks / self._merged_shards()) * group)
        weights = [self._weights(agent.model, self.sizes[agent.name]) for agent in self.agents]
        working = [
            self._decoding(agent.model, self.sizes[agent.name], sequences, cfg.longest_sequence(agent))
            for agent in self.agents
        ]
        everyone = sum(weights, Need())
        return (in_turn(*weights) if self.shape.on_gpu else everyone) + in_turn(*working), everyone

    def _judging(self) -> Need:
        if JUDGE not in self.sizes:
            return Need()
        judge, size = self.cfg.judge, self.sizes[JUDGE]
        longest = judge.model.max_prompt_tokens + judge.max_new_tokens
        weights = self._weights(judge.model, size) * (1 / self.cfg.engine.tensor_parallel)
        return weights + self._decoding(judge.model, size, judge.concurrency, longest)

    def _decoding(self, model: ModelConfig, size: ModelSize, sequences: int, longest: int) -> Need:
        number = weight_bytes(model, self.shape.on_gpu)
        # On a GPU the cache shrinks to the memory that is free.
        cache = (1 if self.shape.on_gpu else sequences) * longest * size.layers * size.cached * number
        at_once = _CANVAS_TOKENS if model.family.has_canvas else _PREFILL_TOKENS
        tokens = min(sequences * longest, max(longest, at_once))
        return Need.up_to(cache + tokens * size.layer_outputs * number + _logits(size, tokens))

    def _learners(self) -> _RankNeed:
        """Weights, gradients and Adam's state, and the frozen models that training consults."""
        trainer, total = self.cfg.trainer, _RankNeed()
        first, last = self.agents[0], self.agents[-1]
        has_reference = trainer.needs_reference or (trainer.method == "dpo" and trainer.preferences.reference)
        for agent in self.agents:
            total += self._learner(agent.model, self.sizes[agent.name])
            total += _RankNeed(self._weights(agent.model, self.sizes[agent.name]) * bool(has_reference))
        if trainer.has_teacher:
            total += _RankNeed(self._weights(first.model, self.sizes.get(TEACHER, self.sizes[first.name])))
        if trainer.value.enabled:
            total += self._learner(first.model, self.sizes.get(VALUE, self.sizes[first.name]))
        if trainer.method == "rlhf":
            size = self.sizes.get(REWARD_MODEL, self.sizes[last.name])
            training = self._learner(last.model, size).device
            total += _RankNeed(Need(self._weights(last.model, size).least, training.most))
        return total

    def _learner(self, model: ModelConfig, size: ModelSize) -> _RankNeed:
        memory, number = self.cfg.trainer.memory, weight_bytes(model, self.shape.on_gpu)
        ranks = self._training_ranks
        trained = size.trained(self.cfg.trainer.lora.rank)
        weights = size.parameters * number / (ranks if memory.zero_stage == 3 else 1)
        gradients = 4 * trained / (ranks if memory.zero_stage >= 2 else 1)
        # Adam's two moments, and float32 masters unless a lone rank works on the weights themselves.
        state = (8 if number == 4 and ranks == 1 else 12) * trained / ranks
        # DeepSpeed's buckets, and its passing copies of a rank's gradient.
        working = Need.up_to((min(1e9, 8 * trained) + gradients) * (ranks > 1))
        if memory.zero_stage == 3 and ranks > 1:
            # A layer's experts are gathered whole, and so is their gradient.
            working += Need.up_to(
                size.experts / size.layers * (number + 4 * (not self.cfg.trainer.lora.rank))
            )
        if memory.offload:
            return _RankNeed(Need.exactly(weights) + working, Need.exactly(gradients + state) + working)
        return _RankNeed(Need.exactly(weights + gradients + state) + working)

    def _training_pass(self) -> Need:
        return in_turn(*map(self._activations, self.agents))

    def _activations(self, agent: Agent) -> Need:
        cfg, size, family = self.cfg, self.sizes[agent.name], agent.model.family
        longest = cfg.longest_sequence(agent)
        if family.is_diffusion and not family.has_canvas:
            # A noised copy of the response for each decoding step that is replayed.
            longest += agent.decoding.max_new_tokens * agent.decoding.steps_per_block
        tokens = max(cfg.trainer.memory.micro_batch_tokens, longest)
        if not family.has_canvas:
            tokens = min(tokens, longest * cfg.rollout.tasks * cfg.rollout.group_size)
        layer = 1.6 * size.layer_outputs + 4 * size.width
        recomputes = cfg.trainer.memory.gradient_checkpointing
        if self.shape.on_gpu if recomputes is None else recomputes:
            kept = size.layers * size.width + 2 * layer
        else:
            kept = (size.layers + 1) * layer
        return Need.up_to(
            tokens * kept * weight_bytes(agent.model, self.shape.on_gpu) + _logits(size, tokens)
        )

    def _saving(self) -> Need:
        """A rank holds one file at a time: part of the weights, or the state of the largest tensor."""
        if self.cfg.trainer.lora.rank:
            return Need()
        sizes = ((agent.model, self.sizes[agent.name]) for agent in self.agents)
        return Need.up_to(
            max(
                max(
                    size.largest_file * weight_bytes(model, self.shape.on_gpu),
                    12 * size.largest_tensor,
                )
                for model, size in sizes
            )
        )

    def _snapshot(self) -> Need:
        """A rank's share of the checkpoint that is being written in the background."""
        if not self.cfg.checkpoint.background or "train" not in self.stages:
            return Need()
        trainer, total = self.cfg.trainer, 0.0
        for agent in [*self.agents, *self.agents[:1] * trainer.value.enabled]:
            number = weight_bytes(agent.model, self.shape.on_gpu)
            # Beside the weights lie Adam's moments, and masters unless the weights are float32.
            total += self.sizes[agent.name].trained(trainer.lora.rank) * (number + (8 if number == 4 else 12))
        return Need.exactly(total / self._training_ranks)

    def _merging(self) -> Need:
        """In float32: one file and a few copies of a tensor, or all that transformers has read."""
        sizes = (self.sizes[agent.name] for agent in self.agents)
        most = max(
            4 * size.largest_file + 12 * size.largest_tensor if size.read_in_turn else 6 * size.parameters
            for size in sizes
        )
        return Need.up_to(most * ("merge" in self.stages))

    def _vllm(self) -> Need:
        name = self.cfg.engine.name
        possible = name == "vllm" or (name == "auto" and self.shape.on_gpu)
        return _VLLM * (possible and any(agent.model.family.runs_on_vllm for agent in self.agents))

    def _samples(self, shards: int) -> Need:
        """One of so many shards of an epoch."""
        cfg = self.cfg
        groups = cfg.rollout.tasks * sum(cfg.joints**turn for turn in range(cfg.rollout.turns))
        tokens = sum(
            agent.decoding.max_new_tokens + agent.model.max_prompt_tokens / 4 for agent in self.agents
        )
        return Need.up_to(groups * cfg.rollout.group_size * tokens * _BYTES_PER_TOKEN / shards)

    def _training_samples(self) -> Need:
        trainer, whole = self.cfg.trainer, self._samples(1)
        # Pairs, values and a reward model's scores are worked out on every rank.
        if trainer.method != "rl" or trainer.value.enabled:
            return whole
        # A loss that pools over several passes sees a whole step's views on every rank.
        may_pool = trainer.loss not in ("clipped", "cispo", "distill", "wd1") or trainer.ratio == "sequence"
        viewed = _VIEWED_BYTES_PER_TOKEN * trainer.passes / (1 if may_pool else self._training_ranks)
        return whole * ((_PLANNED_BYTES_PER_TOKEN + viewed) / _BYTES_PER_TOKEN)

    def _graders(self) -> Need:
        if "grade" not in self.stages:
            return Need()
        reward = self.cfg.reward
        programs = Need.up_to(reward.sandbox.memory_mb * 2**20 * may_run_code(self.cfg))
        return _GRADER + (Need.up_to(_GRADER.most) + programs) * (reward.workers or self.shape.cpus_per_rank)


_IDLE = _RankNeed(), Need()


def may_run_code(cfg: Config) -> bool:
    rewards = {term.reward for term in cfg.reward.terms()}
    return bool(rewards & set(RUN_TESTS)) or (
        "auto" in rewards and cfg.dataset.kind not in ("math", "text", *PUZZLES)
    )


def _logits(size: ModelSize, tokens: float) -> float:
    return 16 * min(_LOGITS_AT_ONCE, tokens * size.vocabulary)
