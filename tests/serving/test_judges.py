import json
import socket
import threading
import traceback
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from harness import SMALL
from inprocess import trajectories, walk_through
from models.specimens import edit_config, lively_model

from rlx import RlxError, load_policy
from rlx.config.compose import compose
from rlx.models.config import ModelConfig, PromptConfig
from rlx.models.tokenizer import decode, load_tokenizer
from rlx.serving import endpoint
from rlx.serving.config import EngineConfig, JudgeConfig
from rlx.serving.judge import open_judge, try_judge

KEY = "sk-test/0123456789abcdef"
HANG, DROP = "hang", "drop"
# How a reply that never ends begins: within its headers, and within its body.
TRICKLES = [b"HTTP/1.1 200 OK\r\nX-Wait: ", b"HTTP/1.1 200 OK\r\nContent-Length: 100000\r\n\r\n"]


def reply(content):
    return 200, {"choices": [{"message": {"role": "assistant", "content": content}}]}


class Handler(BaseHTTPRequestHandler):
    """Plays the server's script, and after that repeats each question in capitals."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append((self.path, self.headers["Authorization"], body))
        self.server.meeting.wait(20)
        step = self.server.script.pop(0) if self.server.script else None
        if step == HANG:
            self.server.ending.wait()
        if step in TRICKLES:
            self.wfile.write(step)
            while not self.server.ending.wait(0.02):
                self.wfile.write(b" ")
        if step in (HANG, DROP, *TRICKLES):
            return
        status, content, *headers = step or reply(body["messages"][-1]["content"].upper())
        data = (content if isinstance(content, str) else json.dumps(content)).encode()
        self.send_response(status)
        for name, value in [("Content-Length", len(data)), *headers]:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(endpoint, "FIRST_WAIT_S", 0.001)
    monkeypatch.setenv("JUDGE_KEY", KEY)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.script, server.seen, server.ending = [], [], threading.Event()
        server.meeting = threading.Barrier(1)
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.ending.set()
        server.shutdown()


def judge_at(server, **changes):
    return JudgeConfig(**{"url": server.url, "served_model": "big", "key_variable": "JUDGE_KEY"} | changes)


def ask(server, questions=("why",), **changes):
    cfg = judge_at(server, **changes)
    return open_judge(cfg, None, EngineConfig()).ask(questions, [2**40 + n for n in range(len(questions))])


def test_a_request_has_the_settings_the_seed_and_the_key(server):
    model = ModelConfig(architecture="qwen2", prompt=PromptConfig(system="Be strict."))
    assert ask(server, ["", "naïve"], model=model, max_new_tokens=7, concurrency=1) == ["", "NAÏVE"]
    messages = [{"role": "system", "content": "Be strict."}, {"role": "user", "content": "naïve"}]
    settings = {"model": "big", "temperature": 0.6, "top_p": 0.95, "max_tokens": 7, "seed": 1}
    assert server.seen[1] == ("/v1/chat/completions", f"Bearer {KEY}", {"messages": messages, **settings})


def test_questions_are_open_together_and_replies_keep_their_order(server):
    server.meeting = threading.Barrier(4)
    assert ask(server, list("abcdefgh"), concurrency=4, retries=0, key_variable=None) == list("ABCDEFGH")
    assert {key for _, key, _ in server.seen} == {None}


@pytest.mark.parametrize(
    "failure", [(500, "oops"), (429, {}), (408, ""), (200, "<html>"), (200, {"choices": []}), DROP, HANG]
)
def test_a_passing_failure_is_tried_again_with_the_same_request(server, failure):
    server.script = [failure, failure]
    assert ask(server, timeout_s=0.5 if failure == HANG else 60) == ["WHY"]
    assert len(server.seen) >= 3
    assert all(request == server.seen[0] for request in server.seen)


@pytest.mark.parametrize(("failure", "cause"), [((503, "busy"), "status 503: busy"), (HANG, "within 0.2 s")])
def test_retries_end_in_an_error_and_not_in_a_verdict(server, failure, cause):
    server.script = [failure] * 3
    with pytest.raises(RlxError, match=f"failed 3 times in a row, last with: .*{cause}"):
        ask(server, retries=2, timeout_s=0.2 if failure == HANG else 60)


@pytest.mark.parametrize("trickle", TRICKLES)
def test_a_reply_that_trickles_meets_the_deadline(server, trickle):
    server.script = [trickle]
    with pytest.raises(RlxError, match=r"no whole reply within 0\.3 s"):
        ask(server, retries=0, timeout_s=0.3)


def test_a_reasoning_model_gets_its_own_name_for_the_limit(server):
    message = "'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead."
    server.script = [(400, {"error": {"message": message, "code": "unsupported_parameter"}})]
    assert ask(server, ["a", "b"], concurrency=1, retries=0, max_new_tokens=7) == ["A", "B"]
    limits = [(body.get("max_tokens"), body.get("max_completion_tokens")) for *_, body in server.seen]
    assert limits == [(7, None), (None, 7), (None, 7)]


@pytest.mark.parametrize(
    ("failure", "remedy"),
    [
        ((401, ""), "judge.key_variable"),
        ((404, "no such model"), "judge.served_model"),
        ((400, "Unsupported value: 'temperature'"), "judge.temperature=1"),
        ((400, "This model's maximum context length is 4096"), "Lower judge.max_new_tokens"),
        ((200, "<html>"), "Check judge.url"),
        (DROP, "judge.try_first=false"),
    ],
)
def test_a_trial_question_finds_a_mistake_at_once(server, failure, remedy):
    server.script = [failure]
    with pytest.raises(RlxError, match=remedy):
        try_judge(judge_at(server))
    try_judge(judge_at(server, try_first=False))
    assert [body["max_tokens"] for *_, body in server.seen] == [JudgeConfig.max_new_tokens]


@pytest.mark.parametrize("answer", [None, (429, "slow down"), HANG])
def test_a_busy_endpoint_passes_its_trial_with_a_warning(server, caplog, answer):
    server.script = [answer]
    try_judge(judge_at(server, timeout_s=0.5 if answer == HANG else 60))
    assert ("did not answer a trial" in caplog.text) == bool(answer)


def test_a_closed_port_is_named(server):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}/v1"
        with pytest.raises(RlxError, match=f"{url}/chat/completions failed 2 times"):
            ask(server, url=url, retries=1)


def test_the_servers_own_delay_is_kept(server, caplog):
    server.script = [(429, "", ("Retry-After", "0.6"))]
    assert ask(server) == ["WHY"]
    assert "again in 1 s" in caplog.text


@pytest.mark.parametrize(
    ("header", "seconds"), [("3", 3), ("", 0), ("1.2.3", 0), ("Fri, 31 Dec 2999 23:59:59 GMT", 900)]
)
def test_retry_after_is_seconds_or_a_date(header, seconds):
    assert endpoint._retry_after(header) == seconds


@pytest.mark.parametrize(
    "refusal",
    [
        (400, {"error": "This model's maximum context length is 8"}),
        (400, {"error": {"message": "Flagged under our usage policy.", "code": "invalid_prompt"}}),
        (413, ""),
        reply(None),
    ],
)
def test_a_question_that_is_turned_down_has_no_reply_and_the_rest_go_on(server, refusal):
    server.script = [refusal]
    assert ask(server, ["a", "b"], concurrency=1) == [None, "B"]


@pytest.mark.parametrize(
    ("failure", "remedy"),
    [((401, ""), "judge.key_variable"), ((404, "no such model"), "judge.served_model"), (307, "judge.url")],
)
def test_a_mistake_in_the_settings_is_not_retried_and_a_redirect_is_not_followed(server, failure, remedy):
    server.script = [(307, "", ("Location", f"{server.url}/elsewhere")) if failure == 307 else failure]
    with pytest.raises(RlxError, match=remedy):
        ask(server)
    assert len(server.seen) == 1


@pytest.mark.parametrize("status", [200, 400, 401, 413, 500])
def test_a_key_that_the_server_repeats_reaches_no_reply_log_or_error(server, caplog, status):
    caplog.set_level("DEBUG")
    echo = f"Bad header: Bearer {KEY}"
    server.script = [reply(echo) if status == 200 else (status, json.dumps(echo).replace("/", "\\/"))] * 2
    try:
        shown = str(ask(server, retries=1))
    except RlxError:
        shown = traceback.format_exc()
    assert server.seen[0][1] == f"Bearer {KEY}"
    assert "0123456789" not in shown + caplog.text


@pytest.mark.parametrize(
    "changes",
    [
        {"key_variable": KEY},
        {"url": f"http://me:{KEY}@127.0.0.1/v1"},
        {"url": f"http://127.0.0.1/?key={KEY}"},
    ],
)
def test_a_key_in_the_settings_is_refused_without_being_repeated(changes):
    with pytest.raises(RlxError, match="key_variable") as caught:
        JudgeConfig(**{"url": "http://127.0.0.1/v1", "served_model": "big"} | changes).check()
    assert "0123456789" not in str(caught.value)


@pytest.mark.parametrize(("value", "problem"), [(" ", "is not set"), (f"{KEY}\nmore", "has a space")])
def test_an_unusable_key_is_refused_before_any_request(server, monkeypatch, value, problem):
    monkeypatch.setenv("JUDGE_KEY", value)
    with pytest.raises(RlxError, match=f"JUDGE_KEY {problem}"):
        ask(server)
    assert not server.seen


def test_a_run_takes_the_endpoints_verdicts_and_saves_no_key(server, tmp_path):
    server.script = [(500, f"Bearer {KEY}"), *[reply(f"With {KEY} I find \\boxed{{1}}")] * 4]
    judge = [f"judge.url={server.url}", "judge.served_model=big", "judge.key_variable=JUDGE_KEY"]
    small = ["epochs=1", "eval.tasks=0", "rollout.tasks=2", "rollout.group_size=2", "rollout.shards=1"]
    process = ["trainer=tracerl_value", "reward=process", "reward.process.verdicts=1"]
    launch = walk_through(compose([*SMALL, "launcher=local", *small, *process, *judge]), tmp_path)
    # Every outcome is wrong, so only the judge can have given these.
    assert [round(score) for item in trajectories(launch, 1, "judge") for score in item.chunk_scores] == [
        1
    ] * 4
    assert "With *** I find" in trajectories(launch, 1, "judge")[0].grade.detail
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and KEY.encode() in file.read_bytes()]


def test_a_local_judge_replies_as_its_model_does_and_skips_what_is_too_long(tmp_path):
    folder = lively_model(tmp_path, "qwen2")
    cfg = JudgeConfig(model=ModelConfig(architecture="qwen2", max_prompt_tokens=40), max_new_tokens=9)
    judge = open_judge(cfg, folder, EngineConfig())
    replies = judge.ask(["why", "x" * 40, "why"], [1, 2, 3])
    judge.rest()
    assert judge.ask(["x" * 40], [1]) == [None]

    tokenizer = load_tokenizer(folder)
    prompt = tokenizer.encode("<|im_start|>user\nwhy<|im_end|>\n<|im_start|>assistant\n")
    first, last = load_policy(folder).generate([prompt] * 2, cfg.decoding, seeds=[1, 3])
    assert replies == [decode(tokenizer, first), None, decode(tokenizer, last)]
    assert replies[0] != replies[2]

    edit_config(folder, max_position_embeddings=48)
    with pytest.raises(RlxError, match="context has 48 tokens"):
        open_judge(cfg, folder, EngineConfig())
    with pytest.raises(RlxError, match="autoregressive"):
        open_judge(replace(cfg, model=ModelConfig(architecture="sdar")), folder, EngineConfig())
