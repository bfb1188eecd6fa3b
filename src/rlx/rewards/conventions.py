"""Tells from a reward function's parameters which project it was written for."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Self

# What rlx and AReaL pass by position.
ARGUMENTS = ("prompt", "completion", "prompt_ids", "completion_ids")
VERL_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")
TRL_ARGUMENTS = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")

# How each convention calls a function.
CONVENTIONS = {
    "rlx": f"as rlx and AReaL do, with ({', '.join(ARGUMENTS)}, **row)",
    "trl": "as TRL does, with lists of prompts, completions and each column",
    "verl": f"as verl does, with ({', '.join(VERL_ARGUMENTS)})",
    "verl_batch": "as verl's batch manager does, with lists of solution_strs, ground_truths and so on",
    "comlrl": "as CoMLRL does, with a list of texts for each agent, and batch_items",
}
# These get all the completions of a prompt in one call.
BATCHED = ("trl", "verl_batch")


@dataclass(frozen=True)
class Parameters:
    """What matters of a signature. Unlike the signature, it can be sent to another process."""

    text: str
    # Those that can be given by name, those of them without a default, and those with one other than None.
    named: frozenset[str]
    required: frozenset[str]
    tunable: frozenset[str]
    # The first four that can be given by position.
    slots: tuple[str, ...]
    takes_any_name: bool
    takes_any_number: bool

    @classmethod
    def of(cls, function: Callable[..., object]) -> Self:
        every = list(inspect.signature(function).parameters.values())
        named = [each for each in every if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
        required = frozenset(each.name for each in named if each.default is each.empty)
        bare = inspect.Signature([each.replace(default=each.empty, annotation=each.empty) for each in every])
        return cls(
            text=str(bare),
            named=frozenset(each.name for each in named),
            required=required,
            tunable=frozenset(each.name for each in named if each.default is not None) - required,
            slots=tuple(each.name for each in every if each.kind < each.VAR_POSITIONAL)[:4],
            takes_any_name=any(each.kind == each.VAR_KEYWORD for each in every),
            takes_any_number=any(each.kind == each.VAR_POSITIONAL for each in every),
        )

    @property
    def fit_rlx(self) -> bool:
        only_names = self.takes_any_name and not (self.named or self.slots or self.takes_any_number)
        return self._have_room or "completion" in self.named or only_names

    def take_positions(self, columns: Collection[str]) -> bool:
        """Whether rlx's four arguments go by position. Not if the third or fourth parameter is a column or
        an option, which must not get token ids."""
        names = [name for name in self.slots[2:] if name in self.named]
        if not self._have_room or all(name.endswith("ids") for name in names):
            return self._have_room
        # Loosely, so that a near miss is an error.
        loose = set(map(_loosely, columns))
        return not any(name in self.tunable or _loosely(name.removeprefix("row_")) in loose for name in names)

    @property
    def _have_room(self) -> bool:
        in_place = {name for name, usual in zip(self.slots, ARGUMENTS, strict=False) if name == usual}
        return (len(self.slots) == 4 or self.takes_any_number) and self.named & {*ARGUMENTS} <= in_place


def detect(parameters: Parameters, columns: Collection[str]) -> str:
    """`columns` are the row's. A function that can only have meant rlx's four positions keeps them."""
    named, slots = parameters.named, parameters.slots
    # No other project passes these. AReaL calls its one string `completions`, so they come first.
    if parameters.required & {"prompt", "completion", "prompt_ids"}:
        return "rlx"
    # Four places that only happen to have another project's names.
    by_position = parameters.take_positions(columns) and len(slots) > 1
    if "solution_str" in named:
        is_renamed = by_position and slots[0] not in VERL_ARGUMENTS and "ground_truth" not in slots
        return "rlx" if is_renamed else "verl"
    if "solution_strs" in named:
        return "verl_batch"
    if named & {"prompt", "completion", "prompt_ids"}:
        return "rlx"
    if "batch_items" in named:
        return "comlrl"
    if named & {"prompts", "completions", "completion_ids"}:
        is_renamed = by_position and slots[0] != "completions" and not {*slots} & {*TRL_ARGUMENTS[3:]}
        return "rlx" if is_renamed else "trl"
    return "rlx"


def choose(parameters: Parameters, setting: str, columns: Collection[str]) -> str:
    return detect(parameters, columns) if setting == "auto" else setting


def _loosely(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))
