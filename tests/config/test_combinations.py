import re
from contextlib import nullcontext
from dataclasses import replace

import pytest

from rlx.config.combinations import idle_settings
from rlx.config.compose import compose
from rlx.config.convert import build, read_yaml, to_yaml
from rlx.config.identity import identity
from rlx.errors import RlxError
from rlx.launchers.fit import check_models, check_ranks
from rlx.plan import plan


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("reward=process", "need a value model"),
        ("reward=process trainer=tracerl_value judge.model.path=null", "needs a judge"),
        ("model=qwen trainer=coupled", "autoregressive"),
        ("trainer=magrpo trainer.value.enabled=true", "serves one agent"),
        ("trainer=magrpo +team.agents.aux.preset=sdr", "sdar"),
        ("trainer=magrpo +team.agents.aux.modle=x", "keys among"),
        ("trainer=magrpo +team.agents.aux.role=Help", "{question}"),
        ("trainer=magrpo +team.agents.aux.decoding.temperature=-1", "team.agents.aux.decoding.temperature"),
        ("+team.agents.solo.solution=low", "two agents or more"),
        ("trainer=magrpo team.joint=cross rollout.turns=3", "rollout.max_trajectories"),
        ("rollout.turns=3 rollout.group_size=2 rollout.stop_above=0.9", "reward.shift"),
        ("trainer=madpo rollout.turns=2", "cannot train on 2 turns"),
        (
            "trainer=marlhf_iter rollout.staleness=1 trainer.preferences.comparator=history",
            "history comparator",
        ),
        ("judge.url=https://me:secret@127.0.0.1/v1", "no user, password or query"),
        ("trainer=madpo team.joint=cross", "aligned"),
        ("trainer=sft rollout.staleness=1", "rollout.staleness"),
        ("rollout.turns=2 feedback.sandbox_slice=some", "feedback.sandbox_slice"),
    ],
)
def test_what_cannot_work_is_refused(overrides, message):
    with pytest.raises(RlxError, match=re.escape(message)):
        compose(overrides.split()).check()


def test_the_samplers_logprobs_are_refused_where_they_differ_by_more_than_rounding():
    usable = compose(["model=sdar", "trainer.old_logprobs=sampler"])

    def check(architecture, **sections):
        sections["model"] = {"architecture": architecture, "path": None}
        cfg = replace(usable, **{key: replace(getattr(usable, key), **own) for key, own in sections.items()})
        cfg.check()
        check_models(cfg, {})

    causal = {"trainer": {"average_over": "tokens"}}
    check("sdar")
    check("llada", trainer={"post_num": 0})
    check("qwen2", engine={"name": "rlx"}, **causal)
    for architecture, sections, need in [
        ("sdar", {"rollout": {"staleness": 1}}, "rollout.staleness=0"),
        ("sdar", {"trainer": {"ratio": "sequence"}}, "a ratio for each token"),
        ("sdar", {"trainer": {"loss": "espo"}}, "a ratio for each token"),
        ("sdar", {"trainer": {"shrink": 2}}, "views that replay"),
        ("sdar", {"trainer": {"masking": "random"}}, "views that replay"),
        ("llada", {"decoding": {"use_cache": True}}, "decoding.use_cache=false"),
        ("llada", {}, "trainer.post_num=0"),
        ("qwen2", causal, "engine.name=rlx"),
        ("sdar_moe", {}, "a dense model"),
    ]:
        with pytest.raises(RlxError, match=f"old_logprobs=sampler needs {need}"):
            check(architecture, **sections)


def test_a_team_is_two_copies_unless_its_agents_are_listed(tmp_path):
    aux, main = compose(["model=llada", "trainer=magrpo"]).agents()
    assert (aux.name, main.name, aux.model.path) == ("aux", "main", main.model.path)
    assert aux.model.prompt.instructions.function != main.model.prompt.instructions.function

    listed = ["+team.agents.z.preset=qwen", "+team.agents.a.decoding.temperature=0.5"]
    cfg = compose(["trainer=magrpo", *listed])
    (tmp_path / "config.yaml").write_text(to_yaml(cfg))
    saved = build(read_yaml(tmp_path / "config.yaml"))
    assert [
        (agent.name, agent.model.family.name, agent.decoding.temperature) for agent in saved.agents()
    ] == [
        ("z", "autoregressive", 1.0),
        ("a", "block_diffusion", 0.5),
    ]
    assert (
        identity(saved, {}) == identity(cfg, {}) != identity(compose(["trainer=magrpo", *listed[::-1]]), {})
    )


def test_a_judge_has_an_array_of_its_own_and_an_endpoint_takes_no_gpu():
    process = ["reward=process", "trainer=tracerl_value", "epochs=1", "launcher.judge.nodes=2"]
    local = compose(process)
    (judge,) = plan(local).named("judge")
    assert judge.shards == local.rollout.shards and [need.name for need in judge.needs] == ["grade"]
    assert (local.resources("judge").nodes, local.resources("judge").gpus) == (2, 1)
    assert compose([*process, "judge.url=http://127.0.0.1:1/v1"]).resources("judge").gpus == 0


def test_a_setting_that_does_nothing_is_pointed_out():
    assert idle_settings(compose(["feedback.mode=plain", "rollout.turns=2"])) == []
    notes = idle_settings(compose(["feedback.mode=plain", "trainer.value.gamma=0.9"]))
    assert [note.split()[0] for note in notes] == ["feedback.*", "trainer.value.*"]


@pytest.mark.parametrize(
    ("nodes", "samplers", "fits"), [(1, 2, True), (1, 3, False), (2, 6, True), (2, 5, False)]
)
def test_each_nodes_sampling_ranks_must_divide_into_vllms_groups(nodes, samplers, fits):
    ranks = [
        f"launcher.allocation.nodes={nodes}",
        "launcher.gpus_per_node=4",
        f"launcher.sampler_ranks={samplers}",
    ]
    cfg = compose(["model=qwen", "engine.tensor_parallel=2", "rollout.staleness=1", *ranks])
    with nullcontext() if fits else pytest.raises(RlxError, match="tensor_parallel"):
        check_ranks(cfg, "allocation")
