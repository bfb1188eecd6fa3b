"""The update inside whole runs, on the real stages in this process."""

import torch
from harness import SMALL, setting
from inprocess import metric, results, trajectories, walk_through
from needs import ROOT
from training.epochs import first_gradient, method_of, read_state

from rlx.algorithms.policy_gradient import update_policy
from rlx.config.changes import changed
from rlx.config.compose import compose
from rlx.plan import Stage
from rlx.runs.advantages import advantage_key, read_advantages
from rlx.seeds import derive_seed
from rlx.training.loop import StepLoop
from rlx.training.trainer import Trainer
from rlx.world import World

BASE = [*SMALL, "launcher=local", "launcher.filesystem_wait_s=0", "model.prompt.format=raw", "eval.tasks=0"]
BASE += ["rollout.tasks=1", "rollout.shards=1", "rollout.group_size=3", "decoding.max_new_tokens=8"]
BASE += ["model.dtype=float32", "trainer=magrpo"]
EXAMPLES = {
    "trainer.advantage": "advantage.py:by_rank",
    "trainer.masking": "masking.py:random_order",
    "trainer.loss": "loss.py:soft_clip",
    "decoding.strategy": "unmasking.py:low_entropy",
}


def test_a_stale_lora_team_runs_all_the_examples_and_resumes_to_the_same_bits(tmp_path):
    own = [setting(key, ROOT / "examples/methods" / value) for key, value in EXAMPLES.items()]
    own += ["+trainer.loss_options.sharpness=3", "trainer.lora.rank=2", "rollout.staleness=1"]
    own += ["trainer.steps_per_epoch=1"]
    launch = walk_through(compose([*BASE, *own, "name=whole"]), tmp_path)
    walk_through(compose([*BASE, *own, "name=stopped", "epochs=1"]), tmp_path)
    stopped = walk_through(compose([*BASE, *own, "name=stopped"]), tmp_path, warned=True)
    assert results(stopped) == results(launch)
    assert metric(launch, "train/main/gate_slope") == [1, 1]
    assert all(norm > 0 for norm in metric(launch, "train/aux/grad_norm"))
    assert metric(launch, "train/logprob_gap")[0] < 1e-5
    samples = trajectories(stopped, 2, "grade")
    stored = read_advantages(stopped.run, stopped.cfg, Stage("train", 2))
    samples.sort(key=lambda each: (each.agent, each.grade.reward))
    assert [stored[advantage_key(each)] for each in samples] == [-1, 0, 1] * 2


def test_each_agent_of_a_mixed_team_learns_with_its_own_models_replay(tmp_path):
    aux = {
        "preset": "dream",
        "model.prompt.format": "raw",
        "model.dtype": "float32",
        "decoding.block_size": 4,
    }
    aux["decoding.steps_per_block"] = 4
    team = [f"+team.agents.aux.{key}={value}" for key, value in aux.items()]
    launch = walk_through(
        compose([*BASE, *team, "model=sdar", "epochs=1", "trainer.steps_per_epoch=1"]), tmp_path
    )
    cfg, samples = launch.cfg, trajectories(launch, 1, "grade")
    replays = [{"shrink": 8, "post_num": 0}, {"shrink": 1, "post_num": None}]

    def gradient(number, replay):
        agent = cfg.agents()[number]
        trainer = Trainer(
            launch.run.source(cfg, agent.name), changed(cfg.trainer, replay, ""), World(), "float32"
        )
        place = {"epoch": 1, "seed": derive_seed(cfg.seed, "train", 1), "agent": number}
        update_policy(trainer, method_of(trainer), samples, agent.decoding, StepLoop(), **place)
        found = first_gradient(trainer, tmp_path / f"{number}-{replay['shrink']}")
        return torch.cat([found[name].flatten() for name in sorted(found)])

    for number, agent in enumerate(cfg.agents()):
        state = read_state(launch.run.state(1) / agent.name)
        taken = torch.cat([state[key].flatten() for key in sorted(state) if key[1] == "exp_avg"])
        own, other = (gradient(number, replays[each]) for each in (number, 1 - number))
        torch.testing.assert_close(taken / (1 - cfg.trainer.adam_beta1), own)
        assert (own - other).norm() > 0.01 * own.norm()
