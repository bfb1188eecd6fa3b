"""Whole epochs of episodes: against TRL's GRPOTrainer, and as they grow longer."""

import inspect
import json
import runpy
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM, PrinterCallback

from .against_trl import RATE, TakeTurns, trl_settings
from .grpo import reward
from .measure import Bench, alternate, speed_up
from .runs import resident_run
from .workloads import GROUP, random_model

_TURNS = 8
_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
# A reply is one of the words, so that rewards differ, and then these tokens.
_WORDS = [f"Step{number}." for number in range(8)]
_CALL = ["\n<tool_call>", '\n{"name"', ': "wait"', ', "arguments"', ": {}}", "\n</tool_call>"]
# It is async, since TRL would run a plain function's calls one by one.
_TOOL = '''
import asyncio, random

async def wait() -> str:
    """Waits for a moment."""
    await asyncio.sleep(random.SystemRandom().uniform(0, 0.2))
    return "Done."
'''
_GAME = """
import rlx

class Game:
    def reset(self, row, seed):
        return None

    def step(self, text):
        return rlx.Step("Go on.", reward=sum(text.encode()) % 101 / 101)
"""


def against_trl(bench: Bench) -> Iterator[str]:
    from datasets import Dataset
    from trl import GRPOTrainer

    size, folder = bench.size, _calling_model(bench)
    (source := bench.folder / "tool.py").write_text(_TOOL + inspect.getsource(reward))
    questions = [f"Wait, for the {number}th time." for number in range(size.epoch_tasks)]
    (data := bench.folder / "waits.jsonl").write_text(
        "\n".join(json.dumps({"question": q}) for q in questions)
    )
    overrides = [
        *["model=smollm", f"model.path={folder}", f"model.dtype={size.dtype}", f"trainer.lr={RATE}"],
        *["dataset=custom", f"dataset.path={data}", "dataset@eval.dataset=toy"],
        *["reward=python", f"reward.function={source}:reward", f"rollout.tasks={size.epoch_tasks}"],
        *["environment=tools", f"environment.tools=[{source}:wait]", f"environment.max_turns={_TURNS}"],
    ]
    their_turns: list[int] = []

    def rewards(completions: list[Any], completion_ids: list[list[int]], **_: Any) -> list[float]:
        their_turns.extend(sum(each["role"] == "assistant" for each in chat) for chat in completions)
        return [reward("", "", [], tokens) for tokens in completion_ids]

    # The first step warms both up.
    args = trl_settings(
        bench,
        size.epoch_tasks,
        max_steps=bench.rounds + 1,
        max_completion_length=1024,
        max_tool_calling_iterations=_TURNS - 1,
    )
    trainer = GRPOTrainer(
        LlamaForCausalLM.from_pretrained(folder, dtype=getattr(torch, size.dtype), use_kernels=False),
        reward_funcs=rewards,
        args=args,
        train_dataset=Dataset.from_list([{"prompt": [{"role": "user", "content": q}]} for q in questions]),
        processing_class=AutoTokenizer.from_pretrained(folder, padding_side="left"),
        tools=[runpy.run_path(str(source))["wait"]],
    )
    trainer.remove_callback(PrinterCallback)
    with resident_run(bench.folder, overrides) as run:
        trainer.add_callback(timed := TakeTurns(run))
        # The model's weights of almost zero give subnormal gradients, which slow a CPU several times over.
        torch.set_flush_denormal(True)
        try:
            trainer.train()
        finally:
            torch.set_flush_denormal(False)
        turns = len(run.trajectories(run.epoch)) / (size.epoch_tasks * GROUP)
    if not turns == fmean(their_turns) == _TURNS:
        raise AssertionError(f"Episodes had {turns} turns against {fmean(their_turns)}, and not {_TURNS}.")
    yield speed_up(timed.theirs[1:], timed.ours[1:])


def _calling_model(bench: Bench) -> Path:
    """It costs what any model of its shape does, but its layers add nothing, and it always calls."""
    from trl.chat_template_utils import qwen2_5_chat_template

    tokenizer = AutoTokenizer.from_pretrained(_TOKENIZER)
    tokenizer.chat_template = qwen2_5_chat_template
    tokenizer.add_tokens([*_WORDS, *_CALL])
    shape = vars(bench.size.trained) | {"vocab_size": len(tokenizer)}
    model = LlamaForCausalLM(
        LlamaConfig(**shape, eos_token_id=tokenizer.eos_token_id, max_position_embeddings=8192)
    )
    chain = [["\n"], _WORDS, *([piece] for piece in _CALL), [tokenizer.eos_token]]
    with torch.no_grad():
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight.zero_()
            layer.mlp.down_proj.weight.zero_()
        model.lm_head.weight.zero_()
        for link, texts in enumerate(pairwise(chain)):
            before, after = (tokenizer.encode("".join(each), add_special_tokens=False) for each in texts)
            model.model.embed_tokens.weight[before] = torch.eye(model.config.hidden_size)[link]
            model.lm_head.weight[after, link] = 10
    folder = bench.folder / "caller"
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def turns(bench: Bench) -> Iterator[str]:
    size = bench.size
    (source := bench.folder / "game.py").write_text(_GAME)
    for preset, architecture in (("sdar", "sdar"), ("smollm", "llama")):
        overrides = [
            *[
                f"model={preset}",
                f"model.path={random_model(bench.folder, architecture, size.trained, size.dtype)}",
            ],
            *["model.prompt.format=chatml", "dataset=toy", f"rollout.tasks={size.epoch_tasks}"],
            *["environment=python", f"environment.factory={source}:Game", f"trainer.lr={RATE}"],
            *["decoding.max_new_tokens=8", "decoding.stop_ids=[]"],
        ]
        with ExitStack() as stack:
            runs = [
                stack.enter_context(
                    resident_run(
                        bench.folder / f"turns-{count}", [*overrides, f"environment.max_turns={count}"]
                    )
                )
                for count in (2 * _TURNS, _TURNS)
            ]
            # This loads the models.
            alternate(1, *(run.next_epoch for run in runs))
            long, short = alternate(bench.rounds, *(run.next_epoch for run in runs))
        yield f"{architecture}, {_TURNS} to {2 * _TURNS} turns: {speed_up(long, short)}"
