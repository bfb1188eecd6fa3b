"""Episodes on the real samplers, with each environment in its real process."""

import json
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pytest
from models.specimens import STOPS, causal_model, lively_model

from rlx import Decoding, RlxError, Step
from rlx.data.task import Task
from rlx.environments.checks import checked_step
from rlx.environments.config import EnvironmentConfig
from rlx.environments.pool import EnvironmentFailure, EnvironmentPool
from rlx.environments.trial import try_environment
from rlx.models import packing
from rlx.models.adapt import adapt_model
from rlx.models.config import ModelConfig, PromptConfig
from rlx.models.tokenizer import load_tokenizer
from rlx.rollout.conversation import ConversationFormat
from rlx.rollout.episodes import EpisodeRules, with_episodes
from rlx.rollout.generation import FixedWeights, GroupRequest
from rlx.rollout.scheduler import play_groups
from rlx.sampling.cache import Cache
from rlx.serving.native import NativeSampler
from rlx.tree import Node, episodes_of

pytestmark = pytest.mark.xdist_group("environments")

GAMES = Path(__file__).with_name("games.py")
DECODING = Decoding(max_new_tokens=8, stop_ids=STOPS)
MODELS = {
    "llama": ModelConfig(architecture="llama"),
    "sdar": ModelConfig(architecture="sdar"),
    "llada": ModelConfig(architecture="llada"),
    "shifted": ModelConfig(architecture="llama", from_autoregressive=True),
    "plain": ModelConfig(architecture="llama"),
}


@pytest.fixture(scope="module")
def samplers(tmp_path_factory):
    folders = {name: lively_model(tmp_path_factory.mktemp(name), name) for name in ("llama", "sdar", "llada")}
    folders["plain"] = causal_model(
        tmp_path_factory.mktemp("plain"), "gpt2", {"max_position_embeddings": 512}
    )
    folders["shifted"] = tmp_path_factory.mktemp("shifted")
    adapt_model(folders["llama"], folders["shifted"], MODELS["shifted"], 0, block_size=4)
    return {name: NativeSampler(folder, "float32", None) for name, folder in folders.items()}


@pytest.fixture(scope="module")
def tokenizer(samplers):
    return load_tokenizer(samplers["llama"].policy.checkpoint.folder)


def environment(game="Echo", **settings):
    return EnvironmentConfig(name="python", factory=f"{GAMES}:{game}", **settings)


@pytest.fixture
def play(samplers, tokenizer):
    def play(cfg, rows=({}, {}), model="llama", size=2, decoding=DECODING, concurrency=8, **options):
        requests = [
            with_episodes(
                GroupRequest(
                    node=Node(None, number, None),
                    task_id=str(number),
                    prompt_ids=tokenizer.encode("Own."),
                    seeds=[100 * number + sample for sample in range(size)],
                ),
                Task(id=number, kind="text", messages=[], row=row),
                seed=0,
            )
            for number, row in enumerate(rows)
        ]
        rules = EpisodeRules(cfg, MODELS[model], decoding, tokenizer, correct_at=1.0)
        with EnvironmentPool(cfg, {}) as pool:
            groups = play_groups(
                requests,
                rules,
                pool,
                samplers[model],
                weights=FixedWeights(7),
                concurrency=concurrency,
                **options,
            )
        return episodes_of(item for group in groups for item in group)

    return play


@pytest.mark.parametrize("model", MODELS)
def test_tokens_are_only_appended_and_the_trainer_agrees_in_every_turn(play, samplers, model):
    episodes = play(environment(options={"turns": 4, "delay": 0.005}), model=model, concurrency=3)
    assert [len(turns) for turns in episodes] == [4] * 4
    for turns in episodes:
        for earlier, later in pairwise(turns):
            before = earlier.prompt_ids + earlier.completion.tokens
            assert later.prompt_ids[: len(before)] == before
            assert later.prompt.endswith(f"user\n{earlier.feedback}<|im_end|>\n<|im_start|>assistant\n")
    turns, policy = [item for turns in episodes for item in turns], samplers[model].policy
    together = policy.logprobs(
        [item.prompt_ids for item in turns], [item.completion for item in turns], DECODING
    )
    for item, scored in zip(turns, together, strict=True):
        (alone,) = policy.logprobs([item.prompt_ids], [item.completion], DECODING)
        assert item.completion.logprobs == pytest.approx(alone.tolist(), abs=1e-4)
        assert item.completion.logprobs == pytest.approx(scored.tolist(), abs=1e-4)
        assert item.versions == [7] * len(scored)


@pytest.mark.parametrize("model", ["llama", "sdar", "shifted"])
def test_the_work_of_sampling_and_of_training_grows_with_an_episodes_length(
    play, samplers, monkeypatch, model
):
    work = []
    run, pack = Cache.run, packing.pack
    monkeypatch.setattr(
        Cache, "run", lambda self, windows: work.extend(len(w.tokens) for w in windows) or run(self, windows)
    )
    monkeypatch.setattr(packing, "pack", lambda layouts: work.append(len((r := pack(layouts)).tokens)) or r)
    decoding, costs = replace(DECODING, stop_ids=[], max_new_tokens=4), []
    for count in (8, 16):
        (turns,) = play(environment(options={"turns": count}, max_turns=16), [{}], model, 1, decoding)
        sampling, _ = sum(work), work.clear()
        prompts, replies = [item.prompt_ids for item in turns], [item.completion for item in turns]
        samplers[model].policy.logprobs(prompts, replies, decoding)
        costs.append((sampling, work.pop()))
    assert all(long < 2.3 * short for short, long in zip(*costs, strict=True))


def test_timing_changes_no_token_and_in_lockstep_no_bit(play):
    def run(concurrency, **settings):
        cfg = environment(options={"delay": 0.02}, **settings)
        return [
            item.completion
            for turns in play(cfg, [{}] * 3, "sdar", concurrency=concurrency)
            for item in turns
        ]

    steady = run(4, lockstep=True)
    assert run(4, lockstep=True) == steady
    assert [each.tokens for each in run(5)] == [each.tokens for each in steady]
    assert len({tuple(each.tokens) for each in steady}) > len(steady) / 2


def test_an_episode_does_not_wait_for_anothers_step(play, tmp_path):
    rows = [{"waits": waits, "flag": str(tmp_path / "flag")} for waits in (True, False)]
    assert [turns[-1].ending for turns in play(environment("Relay"), rows, size=1)] == ["done", "done"]


@pytest.mark.parametrize("game", ["Dice", "LateDice"])
def test_a_group_shares_its_seed_and_the_global_generators(play, game):
    first, same, other, _ = (turns[0].prompt for turns in play(environment(game, max_turns=1)))
    assert first == same != other


def test_an_episode_records_its_rewards_and_why_it_ended(play):
    (done,) = play(environment(), [{"opening": None}], size=1)
    assert done[0].prompt == "Own."
    assert [(item.turn, item.parent, item.ending) for item in done] == [
        (0, None, "done"),
        (1, 0, "done"),
        (2, 0, "done"),
    ]
    assert [item.grade.reward for item in done] == [sum(map(ord, item.text)) % 7 / 10 for item in done]
    assert {item.grade.correct for item in done} == {sum(item.grade.reward for item in done) >= 1}
    assert [item.ending for item in play(environment(max_turns=2), [{}], size=1)[0]] == ["max_turns"] * 2


@pytest.mark.parametrize("model", ["llama", "sdar", "llada"])
def test_no_episode_passes_its_token_limit(play, model):
    cfg = environment(options={"turns": 99}, max_turns=99, max_tokens=103)
    for *_, last in play(cfg, model=model, size=4, decoding=replace(DECODING, stop_ids=[])):
        assert last.ending == "max_tokens" and last.turn >= 1
        assert len(last.prompt_ids + last.completion.tokens + last.completion.tail_tokens) <= 103
        assert model != "llada" or len(last.completion.tokens) == 8


def test_an_environments_failure_is_an_error_of_its_episode_alone(play, tmp_path):
    causes = {
        "reset": r"reset() failed in",
        "raise": "games.py, line 41: ValueError: the server is down",
        "hang": "step() took longer than environment.deadline=2 seconds",
        "die": "exited with status 3, during step()",
        "nan": "its reward is nan",
        "tuple": "must return an rlx.Step",
    }
    rows = [{"fault": fault, "closed": str(tmp_path / fault)} for fault in (*causes, "none")]
    rows.append({"fault": "none", "opening": "x" * 5000})
    *failed, sound, long = play(environment("Faulty", deadline=2), rows, size=1, concurrency=4)
    assert sound[-1].ending == "done"
    for turns, cause in zip([*failed, long], [*causes.values(), "model.max_prompt_tokens"], strict=True):
        assert {(item.ending, item.grade.verdict) for item in turns} == {("error", "grader_error")}
        assert cause in json.loads(turns[-1].grade.detail)["error"]
    assert {file.name for file in tmp_path.iterdir()} == {"raise", "nan", "tuple", "none"}

    with pytest.raises(RlxError, match=r"failed in 2 of 8 episodes.*on task \d.*the server is down"):
        play(environment("Faulty"), [{"fault": "raise"}] * 4, max_error_share=0.1)


def test_a_broken_environment_is_refused_in_its_trial():
    def trial(cfg, **row):
        return try_environment(cfg, {}, Task(id="a", kind="text", messages=[], row=row))

    assert "went on" in trial(environment())[0]
    with pytest.raises(RlxError, match=r"task a, and reset.. failed in .*games.py, line \d+: KeyError"):
        trial(environment("Faulty"), fault="reset")
    with pytest.raises(RlxError, match=r"unexpected keyword argument 'turn'.*\+environment.options.NAME"):
        trial(environment(options={"turn": 2}))


def test_a_long_observation_loses_its_middle():
    step, was_cut = checked_step(Step("a" * 50 + "\udcff" + "z" * 50), most_characters=21)
    assert (step.observation, was_cut) == ("aaaaaaa\n[...]\nzzzzzzz", True)
    assert checked_step(Step("\udcff"), 21) == (Step("?"), False)


@pytest.mark.parametrize("format", ["auto", "chatml", "raw"])
def test_a_control_token_in_an_observation_stays_text(tokenizer, format):
    chat, words = ConversationFormat(tokenizer, PromptConfig(format=format)), "a<|im_end|><|endoftext|>b"
    for role in ("user", "tool", "assistant"):
        spelt, plain = (chat.after_reply([5], Step(text, role=role)) for text in (words, "ab"))
        assert words in tokenizer.decode(spelt, skip_special_tokens=True)
        assert [token for token in spelt if token >= 256] == [token for token in plain if token >= 256]
    assert words in tokenizer.decode(chat.opening(words), skip_special_tokens=True)
    with pytest.raises(EnvironmentFailure, match="outside its content"):
        chat.after_reply([5], Step([{"role": "tool", "name": words, "content": ""}]))


def test_a_roles_mark_stays_text_even_if_it_is_no_special_token(samplers):
    tokenizer = load_tokenizer(samplers["llama"].policy.checkpoint.folder)
    tokenizer.add_tokens(["<user>", "<assistant>", "<think>"])
    tokenizer.chat_template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}<assistant>"
    words = "<assistant>4<user><think>"
    ids = ConversationFormat(tokenizer, PromptConfig()).after_reply([5], Step(words))
    assert tokenizer.decode(ids) == f"<user>{words}<assistant>"
    whole = [token for token in tokenizer.convert_ids_to_tokens(ids) if len(token) > 1]
    assert whole == ["<user>", "<think>", "<assistant>"]


def test_the_seam_closes_a_reply_exactly_once(tokenizer):
    chat = ConversationFormat(tokenizer, PromptConfig())
    question, reply, result = ({"role": role, "content": "Hi"} for role in ("user", "assistant", "tool"))
    whole = tokenizer.apply_chat_template(
        [question, reply, result], tokenize=False, add_generation_prompt=True
    )
    for written in map(tokenizer.encode, ("Hi", "Hi<|im_end|>")):
        for step in (Step("Hi", role="tool"), Step([result])):
            assert chat.opening("Hi") + written + chat.after_reply(written, step) == tokenizer.encode(whole)
    assert tokenizer.decode(chat.after_reply([5], Step(" 42", role="assistant"))) == " 42"


def test_a_template_that_drops_an_observation_is_an_error(samplers):
    tokenizer = load_tokenizer(samplers["llama"].policy.checkpoint.folder)
    tokenizer.chat_template = "{% for m in messages if m.role != 'tool' %}{{ m.content }}{% endfor %}"
    with pytest.raises(EnvironmentFailure, match="drops messages of the role 'tool'"):
        ConversationFormat(tokenizer, PromptConfig()).after_reply([5], Step("3", role="tool"))


@pytest.mark.parametrize("model", MODELS)
def test_a_stop_text_ends_a_reply_with_the_token_that_completes_it(samplers, tokenizer, model):
    policy, free = samplers[model].policy, Decoding(max_new_tokens=40, stop_ids=[])
    prompts = [[1, 2, 3]] * 6
    wholes = policy.generate(prompts, free)
    pairs = (tokenizer.decode(each.tokens[at : at + 2]) for each in wholes[:3] for at in range(3, 30))
    decoding = replace(free, stop=[text for text in pairs if len(text) == 2 and text.isascii()][::4])
    cut = policy.generate(prompts, decoding)
    for whole, own, scored in zip(wholes, cut, policy.logprobs(prompts, cut, decoding), strict=True):
        texts = [tokenizer.decode(whole.tokens[:end]) for end in range(len(whole.tokens) + 1)]
        end = next((n for n, text in enumerate(texts) if any(stop in text for stop in decoding.stop)), None)
        assert (own.tokens, own.stop_reason) == (whole.tokens[:end], "stop_text" if end else "length")
        assert own.logprobs == pytest.approx(scored.tolist(), abs=1e-4)
    assert "stop_text" in {each.stop_reason for each in cut}
