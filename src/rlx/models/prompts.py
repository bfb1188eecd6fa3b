"""From a task to token ids."""

from collections.abc import Sequence
from typing import Any

from rlx.data.task import GYM, PUZZLES, Task
from rlx.errors import RlxError
from rlx.models.config import QUESTION, PromptConfig
from rlx.models.tokenizer import Tokenizer

_ENTRY_POINT = "{entry_point}"
_BY_LETTER = "Answer with the option's letter."
_THINK = "<think>"
# Each earlier turn's reply, and the feedback on it.
History = Sequence[tuple[str, str]]


class Role(str):
    """An instruction that gives an agent its part in a team. Unlike others, `dataset.prompt` keeps it."""


def encode_prompt(tokenizer: Tokenizer, cfg: PromptConfig, task: Task, history: History = ()) -> list[int]:
    text = render_prompt(tokenizer, cfg, task, history)
    # A chat format spells out its own special tokens. Raw text gets the tokenizer's, such as Llama's first.
    return tokenizer.encode(text, add_special_tokens=cfg.format_for(bool(tokenizer.chat_template)) == "raw")


def encode_solution(tokenizer: Tokenizer, task: Task, stop_id: int) -> list[int]:
    if task.solution is None:
        raise RlxError(
            f"Task {task.id} has no solution to train on. Use a dataset that has, or no warm start."
        )
    return encode_reply(tokenizer, task.solution, stop_id)


def encode_reply(tokenizer: Tokenizer, text: str, stop_id: int) -> list[int]:
    return [*tokenizer.encode(text, add_special_tokens=False), stop_id]


def render_prompt(
    tokenizer: Tokenizer, cfg: PromptConfig, task: Task, history: History = (), tools: Sequence[Any] = ()
) -> str:
    """Only a chat template is given the schemas in `tools`, and it may ignore them."""
    turns = _turns(cfg, task)
    for reply, feedback in history:
        turns += [
            {"role": "assistant", "content": task.prefix + reply},
            {"role": "user", "content": feedback},
        ]
    if cfg.format_for(bool(tokenizer.chat_template)) == "raw":
        text = "\n\n".join(turn["content"] for turn in turns) + ("\n\n" if history else "")
    elif cfg.format == "chatml":
        text = "".join(f"<|im_start|>{turn['role']}\n{turn['content']}<|im_end|>\n" for turn in turns)
        text += "<|im_start|>assistant<think>\n" if cfg.start_with_think else "<|im_start|>assistant\n"
    elif cfg.format == "llada":
        text = "".join(f"{_llada_header(turn['role'])}{turn['content']}<|eot_id|>" for turn in turns)
        text += _llada_header("assistant")
    else:
        text = tokenizer.apply_chat_template(
            turns,
            tools=list(tools) or None,
            tokenize=False,
            add_generation_prompt=True,
            enable_thinking=cfg.enable_thinking,
        )
    if task.prefix.startswith(_THINK) and text.rstrip().endswith(_THINK):
        # Both the format and the row open the reasoning.
        return text + task.prefix.removeprefix(_THINK).removeprefix("\n")
    return text + task.prefix


def _llada_header(role: str) -> str:
    header = f"<|startoftext|><|start_header_id|>{role}<|end_header_id|>"
    return f"{header}\n" if role == "assistant" else header


def _turns(cfg: PromptConfig, task: Task) -> list[dict[str, str]]:
    turns = [dict(turn) for turn in task.messages]
    asked = [turn for turn in turns if turn["role"] == "user"]
    template = getattr(cfg.instructions, "text" if task.kind in (*PUZZLES, GYM) else task.kind)
    if asked and (isinstance(template, Role) or not task.own_prompt):
        # Not str.format: templates and questions are full of braces.
        if _ENTRY_POINT in template:
            template = template.replace(_ENTRY_POINT, task.entry_point or "the function")
        question = asked[-1]["content"]
        if task.choices and task.answer and not task.own_prompt:
            question += f"\n{_BY_LETTER}"
        asked[-1]["content"] = template.replace(QUESTION, question)
    if cfg.system is not None and all(turn["role"] != "system" for turn in turns):
        turns.insert(0, {"role": "system", "content": cfg.system})
    return turns
