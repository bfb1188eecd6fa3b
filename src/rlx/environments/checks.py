"""Turns what an environment returned into plain, bounded values, or says what is wrong with it."""

import json
import math
import numbers
import re
import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple, get_args

from rlx.environments.step import Observation, Outcome, Speaker, Step, ToolOffer

_CUT = "\n[...]\n"


class CheckedStep(NamedTuple):
    step: Step
    # Whether its observation was too long, and lost its middle.
    was_cut: bool


def checked_step(step: object, most_characters: int) -> CheckedStep:
    if not isinstance(step, Step):
        raise TypeError(f"it returned {reprlib.repr(step)}, and must return an rlx.Step")
    if step.role not in get_args(Speaker):
        raise TypeError(f"its role is {step.role!r}, and must be one of {', '.join(get_args(Speaker))}")
    if not isinstance(step.metrics, Mapping):
        raise TypeError(f"its metrics are {reprlib.repr(step.metrics)}, and must be a dict of numbers")
    whole = checked_observation(step.observation)
    observation = _shortened(whole, most_characters)
    checked = Step(
        observation=observation,
        reward=_number("reward", step.reward),
        done=_flag("done", step.done),
        metrics={_name(name): _number(f"metric {name}", value) for name, value in step.metrics.items()},
        role=step.role,
        correct=None if step.correct is None else _flag("correct", step.correct),
    )
    return CheckedStep(checked, observation != whole)


def checked_opening(value: object) -> Observation | ToolOffer:
    if isinstance(value, ToolOffer):
        return ToolOffer(value.schemas, _valid(value.appended))
    return checked_observation(value)


def checked_outcome(value: object) -> Outcome | None:
    return Outcome(_number("reward", value.reward), value.state) if isinstance(value, Outcome) else None


def checked_observation(value: object) -> Observation:
    if value is None:
        return None
    if isinstance(value, str):
        return _valid(value)
    if isinstance(value, list | tuple) and value and all(map(_is_message, value)):
        # Through JSON, so that nothing of the user's own classes has to be unpickled elsewhere.
        return [json.loads(_valid(json.dumps(dict(each), ensure_ascii=False))) for each in value]
    raise TypeError(
        f"it gave the model {reprlib.repr(value)} to read. That must be a text, None, or a list of messages "
        "that each have a text as `role` and as `content`"
    )


def _is_message(value: object) -> bool:
    return isinstance(value, Mapping) and all(isinstance(value.get(key), str) for key in ("role", "content"))


def _valid(text: str) -> str:
    """A tool's undecodable output may hold lone surrogates, which no tokenizer takes."""
    return text.encode(errors="replace").decode()


def _shortened(observation: Observation, most: int) -> Observation:
    if observation is None:
        return None
    if isinstance(observation, str):
        return without_middle(observation, most)
    return [{**each, "content": without_middle(each["content"], most)} for each in observation]


def without_middle(text: str, most: int) -> str:
    """A program's output often starts with what was asked, and ends with its error."""
    if len(text) <= most or most < 2 * len(_CUT):
        return text[:most]
    end = (most - len(_CUT)) // 2
    return text[: most - len(_CUT) - end] + _CUT + text[-end:]


def _plain(value: Any) -> Any:
    # A scalar of numpy or torch.
    return value.item() if getattr(value, "ndim", None) == 0 else value


def _number(name: str, value: object) -> float:
    if not isinstance(number := _plain(value), numbers.Real) or not math.isfinite(number):
        raise TypeError(f"its {name} is {reprlib.repr(value)}, and must be a finite number")
    return float(number)


def _flag(name: str, value: object) -> bool:
    if _plain(value) not in (True, False):
        raise TypeError(f"its `{name}` is {reprlib.repr(value)}, and must be True or False")
    return bool(value)


def _name(name: object) -> str:
    """As MLflow takes it."""
    return re.sub(r"[^\w -]", "_", str(name))[:100] or "_"
