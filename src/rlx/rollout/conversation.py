"""The token ids that an environment's words add to an episode.

A chat is never rendered or encoded a second time: that could change the sampled ids, and some templates
rewrite earlier turns. Only what lies between two replies is.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import Any

from jinja2 import TemplateError

from rlx.data.task import Task
from rlx.environments import calls
from rlx.environments.pool import EnvironmentFailure
from rlx.environments.step import Message, Step, ToolOffer
from rlx.models.config import PromptConfig
from rlx.models.prompts import render_prompt
from rlx.models.tokenizer import Tokenizer

# Stands for the content of message N while a chat is rendered.
_SLOT = re.compile(r"@@rlx-(\d+)@@")
_APPENDED = "@@rlx-appended@@"


class ConversationFormat:
    def __init__(self, tokenizer: Tokenizer, cfg: PromptConfig) -> None:
        self._tokenizer, self._cfg = tokenizer, cfg
        special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        # As for a task's prompt, only raw text gets the tokenizer's special tokens.
        self._is_raw = cfg.format_for(bool(tokenizer.chat_template)) == "raw"
        self._control = re.compile("|".join(map(re.escape, special)) or "(?!)")

    def opening(self, observation: str | Sequence[Message]) -> list[int]:
        """The first prompt."""
        messages = _as_messages(observation, "user")
        return self._encode(self._frame(messages), messages, add_special_tokens=self._is_raw)

    def opening_with_tools(self, task: Task, offer: ToolOffer) -> list[int]:
        """The task's own prompt, with the tools."""
        if tag := self._control.search(calls.TAGS):
            raise EnvironmentFailure(f"{tag[0]} is a special token of this model, so no call could be read")
        *earlier, last = task.messages
        messages = [*earlier, {**last, "content": last["content"] + _APPENDED}]
        if not self._template_takes_tools:
            messages = calls.with_tool_list(messages, offer.schemas, self._cfg.system)
        text = self._render(replace(task, messages=messages), offer.schemas * self._template_takes_tools)
        # An instruction may repeat the question.
        frame = [part for piece in text.split(_APPENDED) for part in ("0", piece)][1:]
        return self._encode(frame, _as_messages(offer.appended, "user"), add_special_tokens=self._is_raw)

    def tool_results(self, step: Step) -> Step:
        """The step of an episode with tools, in the form that the model was told to expect."""
        if self._template_takes_tools or step.observation is None or isinstance(step.observation, str):
            return step
        return replace(step, observation=calls.results_as_text(step.observation), role="user")

    def after_reply(self, reply: Sequence[int], step: Step) -> list[int]:
        """From the end of the sampled `reply` to the start of the next."""
        observation = step.observation or ""
        if step.role == "assistant" and isinstance(observation, str):
            return self._encode(["", "0", ""], _as_messages(observation, step.role))
        earlier = [{"role": "user", "content": ""}, {"role": "assistant", "content": ""}]
        messages = [*earlier, *_as_messages(observation, step.role)]
        frame = self._frame(messages)
        frame = frame[2 * frame[1::2].index("1") + 2 :]
        # The model has written the end of its turn, unless it was cut off or stopped in another way.
        last = self._tokenizer.convert_ids_to_tokens(reply[-1])
        if (closing := self._control.search(frame[0])) and closing[0] == last:
            frame[0] = frame[0][closing.end() :]
        return self._encode(frame, messages)

    @cached_property
    def _role_marks(self) -> re.Pattern[str]:
        """Added tokens that divide a chat's turns and are not flagged as special, as in DeepSeek-R1's."""
        chat = [{"role": role, "content": ""} for role in ("user", "assistant", "user")]
        between = "".join(self._frame(chat)[2:-1:2])
        added = self._tokenizer.added_tokens_decoder.values()
        marks = [each.content for each in added if not each.special and each.content.strip()]
        return re.compile("|".join(re.escape(mark) for mark in marks if mark in between) or "(?!)")

    @cached_property
    def _template_takes_tools(self) -> bool:
        """Whether it lists tools, and writes a call in the form that we read. Many drop both in silence."""
        call: dict[str, Any] = {"name": "rlx_call", "arguments": {"a": 1}}
        messages: list[Any] = [
            {"role": "user", "content": "?"},
            {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": call}]},
            {"role": "tool", "name": "rlx_call", "content": "rlx_result"},
        ]
        parameters = {"type": "object", "properties": {}}
        tool = {"name": "rlx_tool", "description": "A tool.", "parameters": parameters}
        task = Task(id="", kind="text", messages=messages, own_prompt=True)
        try:
            text = self._render(task, [{"type": "function", "function": tool}])
        except EnvironmentFailure:
            return False
        return "rlx_tool" in text and "rlx_result" in text and calls.Call(**call) in calls.read_calls(text)

    def _render(self, task: Task, tools: Sequence[dict[str, Any]] = ()) -> str:
        try:
            return render_prompt(self._tokenizer, self._cfg, task, tools=tools)
        except TemplateError as error:
            raise EnvironmentFailure(f"the model's chat template refused its messages: {error}") from error

    def _frame(self, messages: Sequence[Message]) -> list[str]:
        """The format's own texts, and between each two the number of the message that goes there."""
        slots = [{**each, "content": f"@@rlx-{number}@@"} for number, each in enumerate(messages)]
        if spelt := self._control.search(repr(slots)):
            raise EnvironmentFailure(f"a message spells out the control token {spelt[0]} outside its content")
        frame = _SLOT.split(self._render(Task(id="", kind="text", messages=slots, own_prompt=True)))
        for number, each in enumerate(messages):
            if str(number) not in frame[1::2]:
                raise EnvironmentFailure(
                    f"the model's chat template drops messages of the role {each['role']!r}"
                )
        return frame

    def _encode(
        self, frame: list[str], messages: Sequence[Message], add_special_tokens: bool = False
    ) -> list[int]:
        """In one piece, as the model knows its chats, except for contents that spell out a control token."""
        ids: list[int] = []
        text = frame[0]
        for number, following in zip(frame[1::2], frame[2::2], strict=True):
            content = messages[int(number)]["content"]
            if self._control.search(content) or self._role_marks.search(content):
                ids += self._tokenizer.encode(text, add_special_tokens=add_special_tokens and not ids)
                # A role's mark is kept whole unless it is encoded in two pieces.
                cuts = [0, *(mark.start() + 1 for mark in self._role_marks.finditer(content)), len(content)]
                for piece in (content[start:end] for start, end in pairwise(cuts)):
                    ids += self._tokenizer.encode(piece, add_special_tokens=False, split_special_tokens=True)
                text = following
            else:
                text += content + following
        return ids + self._tokenizer.encode(text, add_special_tokens=add_special_tokens and not ids)


def _as_messages(observation: str | Sequence[Message], role: str) -> Sequence[Message]:
    return [{"role": role, "content": observation}] if isinstance(observation, str) else observation
