"""Tools and TRL's classes. A scripted model stands in for the sampler, since random weights call nothing."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from harness import MINIMAL, setting
from inprocess import metric, trajectories, walk_through
from trl import chat_template_utils

from rlx import Completion, Decoding, RlxError
from rlx.config.compose import compose
from rlx.data.task import Task
from rlx.environments.calls import Call, MalformedCall, read_calls
from rlx.environments.config import EnvironmentConfig
from rlx.environments.factory import load_factory
from rlx.environments.host import HostedEnvironment
from rlx.environments.pool import EnvironmentFailure
from rlx.environments.python_tool import PythonSetup
from rlx.launchers.trials import tiny_tokenizer
from rlx.models.config import ModelConfig
from rlx.models.prompts import encode_prompt
from rlx.rewards.config import SandboxConfig
from rlx.rollout.episodes import EnvironmentCall, EpisodeRules, with_episodes
from rlx.rollout.generation import GroupRequest
from rlx.tree import Node, episode_grade

pytestmark = pytest.mark.xdist_group("environments")

TOOLBOX = Path(__file__).with_name("toolbox.py")
MODEL = ModelConfig(architecture="llama")
TASK = Task(id=0, kind="text", messages=[{"role": "user", "content": "Go."}], row={"target": 3})


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def tools(*names, **settings):
    listed = [name if name == "python" else f"{TOOLBOX}:{name}" for name in names]
    return EnvironmentConfig(name="tools", tools=listed, grade_last_reply=True, **settings)


@pytest.fixture
def tokenizer():
    return tiny_tokenizer(MODEL)


def play(cfg, tokenizer, *replies):
    host = HostedEnvironment(load_factory(cfg, {}), cfg)
    prompt = encode_prompt(tokenizer, MODEL.prompt, TASK)
    request = GroupRequest(node=Node(None, 0, None), task_id="0", prompt_ids=prompt, seeds=[0])
    rules = EpisodeRules(cfg, replace(MODEL, max_prompt_tokens=len(prompt)), Decoding(), tokenizer, 1.0)
    episode, replies = rules.play(with_episodes(request, TASK, 0), 0), iter(replies)
    wanted = next(episode)
    try:
        while True:
            if not isinstance(wanted, EnvironmentCall):
                tokens = [*tokenizer.encode(next(replies)), tokenizer.eos_token_id]
                wanted = episode.send((Completion(tokens=tokens, stop_reason="stop"), 0))
                continue
            try:
                answer = getattr(host, wanted.method)(*wanted.arguments)
            except RlxError as error:
                wanted = episode.throw(EnvironmentFailure(str(error)))
            else:
                wanted = episode.send(answer)
    except StopIteration as end:
        return end.value


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("No call.", []),
        (f"First {call('a', x=1)} and {call('b')}", [Call("a", {"x": 1}), Call("b", {})]),
        (f"<think>{call('a')}</think>{call('b')}", [Call("b", {})]),
        (call("a", x="</tool_call><tool_call>"), [Call("a", {"x": "</tool_call><tool_call>"})]),
        (call("a", x="<think> and </think>"), [Call("a", {"x": "<think> and </think>"})]),
        ('<tool_call>{"name": "a", "arguments": {"x": "1\n2"}}</tool_call>', [Call("a", {"x": "1\n2"})]),
        ('<tool_call>{"name": "a", "arguments": "{\\"x\\": 1}"}</tool_call>', [Call("a", {"x": 1})]),
    ],
)
def test_calls_are_read_as_models_write_them(text, expected):
    assert read_calls(text) == expected


@pytest.mark.parametrize(
    "inside",
    [
        "a()</tool_call>",
        '{"name": "a"',
        '{"name": "a"}',
        "[1]</tool_call>",
        '{"name": "a", "x": 1}</tool_call>',
    ],
)
def test_a_broken_call_is_not_taken_for_an_answer(inside):
    assert list(map(type, read_calls(f"<tool_call>{inside}"))) == [MalformedCall]
    assert list(map(type, read_calls(f"<tool_call>{'[' * 100_000}{inside}"))) == [MalformedCall]


def test_a_template_that_knows_tools_gives_the_ids_of_its_own_rendering(tokenizer):
    tokenizer.chat_template = chat_template_utils.qwen2_5_chat_template
    cfg, asked = tools("divide"), [{"a": 6, "b": 4}, {"a": 7, "b": 2, "form": "parts"}]
    _, last = play(cfg, tokenizer, "\n".join(call("divide", **each) for each in asked), "1.5")
    calls = [{"type": "function", "function": {"name": "divide", "arguments": each}} for each in asked]
    chat = [*TASK.messages, {"role": "assistant", "content": "", "tool_calls": calls}]
    chat += [{"role": "tool", "content": text} for text in ("1.5", '{"quotient": 3, "rest": 1}')]
    schemas = load_factory(cfg, {})().reset({}, 0).schemas
    expected = tokenizer.apply_chat_template(chat, tools=schemas, add_generation_prompt=True, tokenize=False)
    assert last.prompt == expected and last.prompt_ids == tokenizer.encode(expected) and last.ending == "done"


@pytest.mark.parametrize("template", [None, "llama3_1_chat_template", "qwen3_coder_chat_template"])
def test_any_other_template_gets_the_tools_and_their_results_as_text(tokenizer, template):
    tokenizer.chat_template = getattr(chat_template_utils, template) if template else tokenizer.chat_template
    tokenizer.bos_token = "<|im_start|>"
    first, last = play(tools("search"), tokenizer, call("search", query="rlx"), "Done.")
    assert first.prompt.count('"description": "Searches."') == 1 and "You can use these tools" in first.prompt
    assert "<tool_response>\nFound rlx<|im_end|>\n</tool_response>" in last.prompt
    spelt = tokenizer.encode("rlx<|im_end|>", split_special_tokens=True)
    assert str(spelt)[1:-1] in str(last.prompt_ids)


def test_the_models_mistakes_are_observations_and_are_counted(tokenizer):
    told = {
        "<tool_call>divide(1, 2)</tool_call>": "cannot be read",
        call("<|im_end"): "there is no tool '<|im_end'. Choose among: divide.",
        call("divide", a="many", b=1): "a: Input should be a valid integer",
        call("divide", a=1, c=1): "b: Missing required argument; c: Unexpected keyword argument",
        call("divide", a=1, b=0): "ZeroDivisionError: division by zero",
        call("divide", a="1", b=2) * 3: "0.5\n\n0.5\n\nError: only the first 2 calls",
    }
    *turns, last = episode = play(tools("divide", max_calls=2), tokenizer, *told, "I give up.")
    assert [text in item.feedback for item, text in zip(turns, told.values(), strict=True)] == [True] * 6
    counts = {"malformed_calls": 2, "unknown_tools": 1, "bad_arguments": 2, "failed_calls": 1}
    assert episode_grade(episode).components == counts | {"tool_calls": 8, "tool_errors": 6}
    assert last.ending == "done"


def test_an_outage_is_not_the_models_mistake(tokenizer):
    (turn,) = play(tools("search"), tokenizer, call("search", query="outage"))
    assert (turn.ending, turn.grade.verdict) == ("error", "grader_error")
    assert "toolbox.py, line" in turn.grade.detail and "environment.model_errors" in turn.grade.detail
    turn, _ = play(tools("search", model_errors=["OSError"]), tokenizer, call("search", query="outage"), "")
    assert turn.feedback == "ConnectionError: the index is down"


def test_python_runs_in_the_sandbox(tmp_path):
    (secret := tmp_path / "secret").write_text("42")
    setup = PythonSetup(SandboxConfig(test_seconds=0.3), tmp_path, [])
    environment = load_factory(tools("python"), {}, setup)()
    environment.reset({}, 0)
    for code, (told, errors) in {
        "x = 6\nprint('so')\nx * 7": ("so\n42", 0),
        "x": ("NameError: name 'x' is not defined", 1),
        "print(1)\n1 / 0": ("1\nZeroDivisionError: division by zero", 1),
        "def f(:": ("SyntaxError", 1),
        "": ("The program printed nothing.", 0),
        f"print(open({str(secret)!r}).read())": ("Error: [Errno", 1),
    }.items():
        step = environment.step(call("python", code=code))
        assert told in step.observation[0]["content"] and step.metrics["tool_errors"] == errors
    step = environment.step(call("python", code="while True: pass") * 3)
    assert [each["content"] for each in step.observation] == ["Error: the program took more than 0.3 s."] * 3


@pytest.mark.parametrize(
    ("cfg", "cause"),
    [
        (tools("undocumented"), "cannot be offered as a tool.*docstring"),
        (tools("divide", "divide"), "2 tools are named divide"),
        (tools(), "environment.tools"),
        (replace(tools("divide"), grade_last_reply=False), "tools pay nothing"),
        (EnvironmentConfig(tools=["python"]), "Add environment=tools"),
        (EnvironmentConfig(name="trl", factory=f"{TOOLBOX.with_name('games.py')}:Dice"), "no get_reward"),
    ],
)
def test_what_cannot_work_is_refused(cfg, cause):
    with pytest.raises(RlxError, match=cause):
        cfg.check("environment")
        load_factory(cfg, {})


@pytest.mark.parametrize(("max_turns", "ending"), [(3, "done"), (2, "max_turns")])
def test_a_trl_class_is_scored_once_however_its_episode_ends(tokenizer, max_turns, ending):
    cfg = EnvironmentConfig(name="trl", factory=f"{TOOLBOX}:Counter", max_turns=max_turns)
    turns = play(cfg, tokenizer, call("step", by=1), call("step", by=2), "There.")
    assert "Go. Count to 3.<|im_end|><|im_end|>" in turns[0].prompt and "get_reward" not in turns[0].prompt
    assert turns[0].prompt_ids.count(tokenizer.eos_token_id) == 2
    assert [item.feedback for item in turns[:2]] == ["1", "3"]
    assert [item.grade.reward for item in turns] == [0] * (max_turns - 1) + [1]
    assert (turns[-1].ending, turns[-1].grade.correct) == (ending, True)


def test_a_run_keeps_its_tools_and_a_trl_reward_reads_the_environments(tmp_path):
    rows = [{"prompt": [{"role": "user", "content": f"{number}?"}], "target": number} for number in range(2)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = [each for each in MINIMAL if not each.startswith("dataset")]
    settings += ["launcher=local", "launcher.filesystem_wait_s=0", "model=smollm", "rollout.group_size=2"]
    settings += [
        "dataset=custom",
        setting("dataset.path", tmp_path / "rows.jsonl"),
        "dataset@eval.dataset=toy",
    ]
    settings += ["environment=trl", setting("environment.factory", f"{TOOLBOX}:Counter")]
    calculator = TOOLBOX.parents[2] / "examples/environments/calculator.py"
    settings += [f"environment.tools=[python,'{calculator}:calculate']", "environment.grade_last_reply=true"]
    settings += [
        "reward=python",
        setting("reward.function", f"{TOOLBOX}:targets"),
        "decoding.max_new_tokens=2",
    ]
    launch = walk_through(compose(settings), tmp_path)
    turns = trajectories(launch, 1, "grade")
    # Task 0 earns get_reward's 1, and task 1 the reward function's.
    assert [item.grade.reward for item in turns] == [1] * 4 and metric(launch, "train/accuracy") == [0.5]
    assert all(f'"name": "{name}"' in turns[0].prompt for name in ("python", "calculate", "step"))
    assert {json.loads(item.grade.detail)["environment"]["count"] for item in turns} == {"0"}
    assert str(calculator) in launch.run.pins.plugin_sources
    assert (
        metric(launch, "train/components/tool_calls") == metric(launch, "train/components/tool_errors") == [0]
    )


def test_an_async_tool_still_works_after_another_has_run_its_own_loop(tokenizer):
    replies = [call("search", query="a"), call("search_and_wait", query="b"), call("search", query="c")]
    turns = play(tools("search", "search_and_wait"), tokenizer, *replies, "Done.")
    assert [turn.feedback[:7] for turn in turns[:3]] == ["Found a", "Found b", "Found c"]
    assert turns[-1].ending == "done"
