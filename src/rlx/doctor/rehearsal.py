"""Takes a tiny model through all that a run will use. Every rank of the job makes every check."""

import os
import socket
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from rlx.config.schema import Config
from rlx.errors import RlxError
from rlx.models.config import ModelConfig, TinyConfig
from rlx.sampling.decoding import Decoding
from rlx.world import World

if TYPE_CHECKING:
    from rlx.training.trainer import Trainer
    from rlx.trajectory import Completion

# The size of a real model's heads, which decides the kernels that are compiled.
_HEAD_SIZE = 128
_NEW_TOKENS = 32
_PROMPTS = [list(range(1, 2 + 37 * number)) for number in range(4) for _ in range(2)]
# In nats. bfloat16 stays ten times below it.
_MOST_GAP = 0.05
_NUMBERS_SUMMED = 2**22


@dataclass(frozen=True)
class Step:
    subject: str
    check: Callable[["Rehearsal"], str]
    remedy: str
    # A check that takes longer is taken to hang.
    seconds: int = 300


class Rehearsal:
    """Each check returns what it found, or raises. It needs those before it to have passed."""

    def __init__(self, cfg: Config, folder: Path) -> None:
        self.cfg, self.folder = cfg, folder
        self.agent = cfg.agents()[0]
        self.world = World()

    @cached_property
    def weights(self) -> Path:
        """This rank's own copy of the tiny model, which is the same on all."""
        from rlx.models.tiny import make_tiny_model

        heads = 2 * self.cfg.engine.tensor_parallel
        width = heads * _HEAD_SIZE
        tiny = TinyConfig(hidden_size=width, mlp_size=width, heads=heads, kv_heads=heads // 2)
        folder = self.folder / f"model-{os.environ['RANK']}"
        model = self.agent.model
        architecture = "sdar" if model.from_autoregressive else model.architecture
        make_tiny_model(ModelConfig(architecture=architecture, tiny=tiny), folder, seed=0)
        return folder

    @cached_property
    def decoding(self) -> Decoding:
        size = min(self.agent.decoding.block_size, _NEW_TOKENS)
        return Decoding(
            max_new_tokens=_NEW_TOKENS, stop_ids=[], block_size=size, steps_per_block=min(size, 4)
        )

    @cached_property
    def completions(self) -> "list[Completion]":
        from rlx.models.loading import load_policy

        return load_policy(self.weights, self.agent.model.dtype).generate(_PROMPTS, self.decoding)

    def kernels(self) -> str:
        import torch

        if torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        where = "the GPU" if torch.cuda.is_available() else "the CPU"
        return f"sampling and a backward pass work on {where}; {self._agreement(self.completions)}"

    def _agreement(self, completions: "list[Completion]") -> str:
        import torch

        from rlx.models.loading import load_policy

        policy = load_policy(self.weights, self.agent.model.dtype)
        scored = torch.cat(policy.logprobs(_PROMPTS, completions, self.decoding))
        scored.sum().backward()
        if not all(each.grad is None or each.grad.isfinite().all() for each in policy.parameters()):
            raise RlxError("the gradient is not finite")
        sampled = scored.new_tensor([value for each in completions for value in each.logprobs])
        gap = float((scored.detach() - sampled).abs().mean())
        if not gap < _MOST_GAP:
            raise RlxError(f"sampler and trainer disagree by {gap:.2g} nats")
        return f"sampler and trainer agree within {gap:.0e} nats"

    def meeting(self) -> str:
        self.world = World.join()
        hosts = self.world.gather(socket.gethostname())
        return f"{len(hosts)} rank(s) on {len(set(hosts))} node(s) reach one another"

    def collectives(self) -> str:
        import torch
        import torch.distributed as dist

        from rlx.models.network import choose_device

        size = self.world.size
        if size == 1:
            return "a lone rank needs none"
        numbers = torch.full([_NUMBERS_SUMMED], self.world.rank + 1.0, device=choose_device())
        dist.all_reduce(numbers)
        if not (numbers == size * (size + 1) / 2).all():
            raise RlxError("the sum over the ranks is wrong")
        return f"{dist.get_backend().upper().replace('GLOO', 'Gloo')} sums over {size} ranks"

    def training(self) -> str:
        self.trainer = self._trainer(self.weights)
        self._step(self.trainer)
        memory = self.cfg.trainer.memory
        engine = (
            f"DeepSpeed ZeRO-{memory.zero_stage}" if self.world.size > 1 else "torch, as a lone rank does"
        )
        return f"an optimiser step with {engine}" + ", offloaded" * memory.offload

    def checkpoint(self) -> str:
        weights, state = self.folder / "weights", self.folder / "state"
        for folder in (weights, state):
            folder.mkdir(exist_ok=True)
        self.trainer.save_weights(weights)
        self.trainer.save_state(state)
        self.world.barrier()
        expected = self._step(self.trainer), self._step(self.trainer)
        self.trainer.close()
        reloaded = self._trainer(weights)
        reloaded.load_state(state)
        found = self._step(reloaded), self._step(reloaded)
        reloaded.close()
        if any(abs(new / old - 1) > 1e-3 for new, old in zip(found, expected, strict=True)):
            raise RlxError(f"after a reload the gradient norms are {found}, and without it {expected}")
        return "saved and reloaded, training goes on as it would have"

    def _trainer(self, weights: Path) -> "Trainer":
        from rlx.training.config import TrainerConfig
        from rlx.training.trainer import Trainer

        own = self.cfg.trainer
        cfg = TrainerConfig(
            lr=1e-3, steps_per_epoch=1, max_logprob_gap=None, memory=own.memory, lora=own.lora
        )
        return Trainer(weights, cfg, self.world, self.agent.model.dtype)

    def _step(self, trainer: "Trainer") -> float:
        """Returns the gradient's norm."""
        from rlx.algorithms.method import Method
        from rlx.algorithms.policy_gradient import update_policy
        from rlx.training.loop import StepLoop
        from rlx.trajectory import Grade, Trajectory

        trajectories = [
            Trajectory(
                task=index // 2,
                task_id=str(index // 2),
                sample=index % 2,
                prompt_ids=prompt,
                completion=completion,
                grade=Grade(reward=index % 2, correct=False, verdict="wrong"),
            )
            for index, (prompt, completion) in enumerate(
                zip(_PROMPTS, self.world.broadcast(self.completions), strict=True)
            )
        ]
        method = Method(trainer.cfg, trainer.checkpoint.family, trainer.checkpoint.own_stop_ids)
        result = update_policy(trainer, method, trajectories, self.decoding, StepLoop(), epoch=1, seed=0)
        return result.metrics["grad_norm"]

    def vllm(self) -> str:
        import torch

        from rlx.serving.sampler import open_sampler, uses_vllm

        engine, model = self.cfg.engine, self.agent.model
        if not uses_vllm(engine, model.family, torch.cuda.is_available()):
            return "not used: rlx's own sampler draws the samples"
        if self.world.local_rank:
            return "tried by the node's first rank"
        sampler = open_sampler(self.weights, engine, model.dtype, max_tokens=256)
        try:
            sampler.rest()
            sampler.load(self.weights)
            completions = sampler.generate(_PROMPTS, self.decoding)
        finally:
            sampler.close()
        return f"it starts, sleeps, takes new weights and samples; {self._agreement(completions)}"


STEPS = {
    "kernels": Step(
        "kernels",
        Rehearsal.kernels,
        "The kernels need Triton, a C compiler and Python.h on the nodes, or in the container. "
        "+launcher.env.RLX_ATTENTION=dense does without them, and is slower.",
    ),
    "meeting": Step(
        "ranks",
        Rehearsal.meeting,
        "Nodes must reach one another by host name, on any port. Name the network interface that joins them "
        "with +launcher.env.GLOO_SOCKET_IFNAME=NAME (`ip addr` in a job lists them).",
    ),
    "collectives": Step(
        "collectives",
        Rehearsal.collectives,
        "Rehearse with +launcher.env.NCCL_DEBUG=INFO. The usual cures are NCCL_SOCKET_IFNAME=NAME, "
        "NCCL_IB_DISABLE=1 or NCCL_P2P_DISABLE=1 in launcher.env, one GPU for each rank, and a container "
        "that sees /dev/shm and /dev/infiniband.",
        seconds=120,
    ),
    "training": Step(
        "training",
        Rehearsal.training,
        "Install the versions of DeepSpeed and torch that constraints.txt names. If DeepSpeed asks for "
        "CUDA_HOME, load the site's CUDA module in launcher.setup.",
    ),
    "checkpoint": Step(
        "checkpoint",
        Rehearsal.checkpoint,
        "runs_dir must be one file system on all nodes, with room and inodes to spare.",
    ),
    "vllm": Step(
        "vLLM",
        Rehearsal.vllm,
        "Give a working vLLM's interpreter as engine.python, lower engine.memory_share, or sample without it "
        "by engine.name=rlx.",
        seconds=600,
    ),
}
