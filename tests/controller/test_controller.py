"""Workers are threads here, which spares each an import of torch, except where processes are the point."""

import os
import runpy
import shutil
import signal
import socket
import subprocess
import sys
import threading
from itertools import count
from multiprocessing import Pipe
from types import SimpleNamespace

import hydra
import pytest
import torch
from models.specimens import STOPS, lively_model, slow_logprobs, stock_model
from needs import ROOT

from rlx import RlxError, RolloutController, load_policy
from rlx.controller import pool, worker
from rlx.processes import Child
from rlx.serving.native import NativeSampler

REWARD = """
def of_ids(prompt, completion, prompt_ids, completion_ids, **row):
    return row["bonus"] + completion_ids[0] / 1000
"""
PRESETS = {"llama": "smollm", "sdar": "sdar", "Dream": "dream", "llada": "llada"}


class ThreadChild(Child):
    def __init__(self, number, workers):
        self._name, self.process = f"Rollout worker {number}", SimpleNamespace(poll=lambda: None)
        self.link, far = Pipe()
        self._thread = threading.Thread(target=worker.serve, args=[far], daemon=True)
        self._thread.start()

    def kill(self):
        with socket.socket(fileno=os.dup(self.link.fileno())) as link:
            link.shutdown(socket.SHUT_RDWR)
        self._thread.join()


@pytest.fixture(autouse=True)
def threads(request, monkeypatch):
    if "processes" not in request.node.name:
        monkeypatch.setattr(pool, "start_worker", ThreadChild)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = lively_model(tmp_path_factory.mktemp("model"), "llama")
    (folder / "reward.py").write_text(REWARD)
    return folder


def settings(model, *more, preset="smollm"):
    return [
        *(f"model={preset}", f"model.path={model}", "model.prompt.format=raw", "dataset.kind=text"),
        *("reward=python", f"reward.function={model}/reward.py:of_ids", "reward.workers=1"),
        *("rollout.tasks=2", "rollout.group_size=3", "decoding.max_new_tokens=6", *more),
    ]


def rows(*ids):
    return [{"id": number, "question": "?" * (1 + number % 5), "bonus": number} for number in ids]


def ids(batch, size=3):
    assert [episode.task_id for episode in batch] == [e.task_id for e in batch[::size] for _ in range(size)]
    return [int(episode.task_id) for episode in batch[::size]]


def drawn_by(batch):
    return {version for episode in batch for version in episode.versions[len(episode.prompt_ids) :]}


def buffered(controller):
    """The finished groups, once nothing runs and nothing more may start."""
    queue = controller._queue
    with controller._changed:
        assert controller._changed.wait_for(lambda: not queue.running and not queue.startable, 60)
        return len(queue.started)


def changed(model, folder):
    policy = load_policy(model)
    generator = torch.Generator().manual_seed(0)
    for parameter in policy.parameters():
        parameter.data += 0.1 * torch.randn(parameter.shape, generator=generator)
    policy.save(folder)
    return folder


@pytest.mark.parametrize(("workers", "size"), [(1, 1), (5, 16)])
def test_generate_batch_needs_no_loop_and_gives_every_field(model, workers, size):
    more = (f"rollout.group_size={size}", f"decoding.stop_ids={STOPS}")
    with RolloutController(settings(model, *more), num_workers=workers) as controller:
        batch = controller.generate_batch(rows(0, 7, 3, 4, 9, 1))
        assert controller.generate_batch([]).tensors()["input_ids"].shape == (0, 0)
    assert ids(batch, size) == [0, 7, 3, 4, 9, 1]
    assert len({tuple(episode.input_ids) for episode in batch}) > 5 * size
    tensors, stock = batch.tensors(), stock_model(model)
    for index, episode in enumerate(batch):
        prompt, tokens = episode.prompt_ids, episode.completion.tokens
        before, drawn = len(prompt), len(tokens)
        after = max(len(other.input_ids) for other in batch) - before - drawn
        exact = slow_logprobs(stock, prompt, episode.completion, controller.decoding).tolist()
        assert {name: tensor[index].tolist() for name, tensor in tensors.items()} == {
            "input_ids": prompt + tokens + [0] * after,
            "attention_mask": [True] * (before + drawn) + [False] * after,
            "loss_mask": [0] * before + [1] * drawn + [0] * after,
            "logprobs": pytest.approx([0] * before + exact + [0] * after, abs=1e-4),
            "versions": [-1] * before + [0] * drawn + [-1] * after,
            "rewards": pytest.approx(int(episode.task_id) + tokens[0] / 1000),
        }


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("staleness", [0, 1, 2])
def test_the_buffer_holds_what_the_staleness_allows_however_many_workers(model, staleness, workers):
    with RolloutController(
        settings(model, f"rollout.staleness={staleness}"), num_workers=workers
    ) as controller:
        controller.start_generate_loop()
        controller.submit(rows(0, 1, 2, 3))
        assert buffered(controller) == min(4, (staleness + 1) * 2)
        controller.update_weights(model)
        controller.submit(rows(4, 5, 6, 7))
        assert buffered(controller) == (expected := min(8, (staleness + 2) * 2))
        # Neither taking groups nor sampling on the side changes the allowance.
        assert ids(controller.prepare_batch(3)) == [0, 1, 2]
        assert drawn_by(controller.generate_batch(rows(8))) == {1}
        assert buffered(controller) == expected - 3


def test_with_room_for_two_batches_one_is_sampled_while_the_other_is_graded(model, monkeypatch):
    calls, generate = threading.Semaphore(0), NativeSampler.generate

    def counted(sampler, prompts, *arguments, **options):
        assert len(prompts) == 6
        calls.release()
        return generate(sampler, prompts, *arguments, **options)

    def keep(group):
        return group[0].task_id != "0" or (calls.acquire(timeout=30) and calls.acquire(timeout=30))

    monkeypatch.setattr(NativeSampler, "generate", counted)
    chosen = settings(model, "rollout.staleness=1")
    with RolloutController(chosen, max_concurrent_rollouts=4, keep=keep) as controller:
        controller.start_generate_loop()
        controller.submit(rows(0, 1, 2, 3))
        assert ids(controller.prepare_batch(4)) == [0, 1, 2, 3]


def test_a_resumed_loop_starts_no_burst_of_stale_work(model):
    with RolloutController(settings(model, "rollout.staleness=1"), version=7) as controller:
        controller.start_generate_loop()
        controller.submit(rows(*range(20)))
        assert buffered(controller) == 4
        assert drawn_by(controller.prepare_batch()) == {7}


def test_a_group_that_is_turned_down_frees_its_place(model):
    with RolloutController(settings(model), keep=lambda group: int(group[0].reward) % 3 == 0) as controller:
        controller.start_generate_loop()
        controller.submit(rows(*range(1, 11)))
        assert ids(controller.prepare_batch()) == [3, 6]
        with pytest.raises(RlxError, match="allows only 0 more at version 0"):
            controller.prepare_batch()
        controller.update_weights(model)
        with pytest.raises(RlxError, match=r"1 are left. Submit more rows"):
            controller.prepare_batch()
        assert ids(controller.prepare_batch(1)) == [9]


@pytest.mark.parametrize(
    ("architecture", "interrupt"), [*((name, True) for name in PRESETS), ("llama", False)]
)
def test_each_token_has_the_version_and_the_odds_of_the_weights_that_drew_it(
    model, tmp_path, monkeypatch, architecture, interrupt
):
    old = lively_model(tmp_path / "old", architecture)
    new = changed(old, tmp_path / "new")
    shutil.copy(model / "reward.py", old)
    steps, midway, generate = count(), threading.Event(), NativeSampler.generate

    def held_at_the_sixth_step(sampler, *arguments, interrupted, **options):
        def ask():
            if next(steps) == 5:
                midway.set()
                assert controller._workers.handles[0].child.sent.wait(60)
            return interrupted()

        return generate(sampler, *arguments, interrupted=ask, **options)

    def send(child, **message):
        Child.send(child, **message)
        if message.get("version") == 1:
            child.sent.set()

    monkeypatch.setattr(NativeSampler, "generate", held_at_the_sixth_step)
    monkeypatch.setattr(ThreadChild, "sent", threading.Event(), raising=False)
    monkeypatch.setattr(ThreadChild, "send", send, raising=False)
    more = ["max_new_tokens=16", "stop_ids=[]", "block_size=4", "steps_per_block=4", "use_cache=false"]
    more = [f"decoding.{item}" for item in (*more, "strategy=low_confidence_static")]
    chosen = settings(old, *more, "rollout.concurrency=4", preset=PRESETS[architecture])
    with RolloutController(chosen, interrupt=interrupt) as controller:
        controller.start_generate_loop()
        controller.submit(rows(3, 4))
        assert midway.wait(60)
        controller.update_weights(new)
        batch = controller.prepare_batch()

    # The last two had not begun.
    expected = [{0, 1}] * 4 + [{1}] * 2 if interrupt else [{0}] * 6
    assert [drawn_by([episode]) for episode in batch] == expected
    models = stock_model(old), stock_model(new)
    for episode in batch:
        prompt, completion = episode.prompt_ids, episode.completion
        assert len(completion.tokens) == 16 + (-len(prompt) % 4 if architecture == "sdar" else 0)
        exact = [slow_logprobs(each, prompt, completion, controller.decoding).tolist() for each in models]
        stamped = [exact[version][place] for place, version in enumerate(episode.versions[len(prompt) :])]
        assert completion.logprobs == pytest.approx(stamped, abs=1e-3)
        assert exact[0] != pytest.approx(exact[1], abs=0.1)


def test_worker_processes_stream_and_the_death_of_one_is_an_error(model, tmp_path):
    controller = RolloutController(settings(model, "rollout.staleness=1"), num_workers=2)
    with controller:
        controller.start_generate_loop()
        workers = controller._workers
        processes = [handle.child.process for handle in workers.handles]
        controller.submit(rows(*range(12)))
        for step in range(3):
            batch = controller.prepare_batch()
            assert ids(batch) == [2 * step, 2 * step + 1]
            assert drawn_by(batch) <= {step - 1, step}
            controller.update_weights(changed(model, tmp_path) if step == 0 else model)
        buffered(controller)
        # Stopped, it takes work and cannot answer.
        processes[0].send_signal(signal.SIGSTOP)
        threading.Timer(0.2, processes[0].kill).start()
        for call in (lambda: controller.generate_batch(rows(1, 2)), controller.prepare_batch):
            with pytest.raises(RlxError, match="Rollout worker 0 was killed by SIGKILL"):
                call()
    assert workers.exiting.is_set() and not workers.collector.is_alive() and not workers.handles
    assert None not in [process.poll() for process in processes]


def test_no_row_is_lost_when_a_worker_fails_and_the_loop_starts_again(model, monkeypatch):
    with RolloutController(settings(model)) as controller:
        with monkeypatch.context() as patch:
            patch.setattr(NativeSampler, "generate", lambda *arguments, **options: 1 / 0)
            controller.start_generate_loop()
            controller.submit(rows(0, 1, 2))
            with pytest.raises(RlxError, match="Rollout worker 0 failed: ZeroDivisionError"):
                controller.prepare_batch()
            controller.stop_generate_loop()
        controller.start_generate_loop()
        assert ids(controller.prepare_batch()) == [0, 1]


def test_a_broken_reward_is_an_error_and_not_a_zero(model):
    with RolloutController(settings(model)) as controller, pytest.raises(RlxError, match=r"KeyError.*bonus"):
        controller.generate_batch([{"question": "?"}])


def test_an_episode_whose_reward_failed_is_never_trained_on(model, caplog):
    given = [*rows(0), {"id": 1, "question": "?"}, *rows(2)]
    with RolloutController(settings(model, "reward.max_error_share=0.9")) as controller:
        controller.start_generate_loop()
        controller.submit(given)
        assert ids(controller.prepare_batch()) == [0, 2]
        tensors = controller.generate_batch(given).tensors()
    assert "Dropped the group of row 1" in caplog.text
    failed = [False] * 3 + [True] * 3 + [False] * 3
    assert tensors["rewards"].isnan().tolist() == (tensors["loss_mask"].sum(1) == 0).tolist() == failed


def test_mistakes_are_refused_and_change_nothing(model, tmp_path):
    with pytest.raises(RlxError, match="reward=process needs a launched run"):
        RolloutController(["reward=process"])
    with pytest.raises(RlxError, match="special_tokens"):
        RolloutController(settings(model, "model.special_tokens=['<tool>']"))
    with pytest.raises(RlxError, match="num_workers=0"):
        RolloutController(settings(model), num_workers=0)
    with RolloutController(settings(model)) as controller:
        with pytest.raises(RlxError, match="Call start_generate_loop"):
            controller.submit(rows(0))
        controller.start_generate_loop()
        for bad, cause in [
            ("text", "Give a list"),
            ({"x": 1}, "no question"),
            ({"question": "?" * 999}, "999"),
        ]:
            with pytest.raises(RlxError, match=f"Row 1 .*{cause}"):
                controller.submit([*rows(0), bad])
        with pytest.raises(RlxError, match=r"no config.json"):
            controller.update_weights(tmp_path)
        assert (buffered(controller), controller.version) == (0, 0)


def test_it_can_be_made_inside_another_hydra_app(model, tmp_path):
    (tmp_path / "mine.yaml").write_text("steps: 3")
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.3"):
        assert RolloutController(settings(model)).decoding.max_new_tokens == 6
        assert hydra.compose("mine") == {"steps": 3}


def test_the_example_trains(model, capsys):
    example = runpy.run_path(str(ROOT / "examples/own_loop.py"))
    reward = [f"reward.function={model}/reward.py:first"]
    (model / "reward.py").write_text(REWARD + "def first(p, c, ids, drawn, **row): return drawn[0] / 260")
    trained = example["train"](model, steps=3, more_settings=reward)
    assert [line.partition(":")[0] for line in capsys.readouterr().out.splitlines()] == [
        f"step {step}" for step in range(3)
    ]
    assert not any(map(torch.equal, trained.parameters(), load_policy(model).parameters()))
    rewards = [example["names_the_digit"]("", text, [], [], answer="5") for text in (" 5.", " 45", " five")]
    assert rewards == [1, 0, 0]


def test_importing_it_needs_no_torch():
    script = "import sys, rlx; rlx.RolloutController; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
