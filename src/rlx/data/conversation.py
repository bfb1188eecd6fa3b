"""The turns that the model is given, and what its row has of the reply."""

from dataclasses import dataclass

from rlx.data.answers import final_answer
from rlx.data.cells import BadRow, as_typed, is_blank, plain_name, require_characters, structure_if_any
from rlx.data.chats import FINISHED, Turns, chat_turns
from rlx.data.columns import Cells
from rlx.data.layouts import PROMPT_COLUMNS, USUAL_NAMES
from rlx.data.pairs import Pair
from rlx.data.records import Row


@dataclass
class Conversation:
    # They end with the user's question. Empty where only `dataset.prompt` can make them.
    turns: Turns
    # The start of the reply, which the model continues.
    prefix: str = ""
    # The row's whole reply, which the model must not see.
    reply: str | None = None
    # Whether the row has it ready for a model, so that its other columns are not meant to be shown.
    is_prepared: bool = False

    @property
    def question(self) -> str:
        return self.turns[-1]["content"] if self.turns else ""

    @question.setter
    def question(self, text: str) -> None:
        self.turns[-1]["content"] = text

    @property
    def asked(self) -> str:
        return "\n".join(turn["content"] for turn in self.turns if turn["role"] == "user")

    def replace(self, turns: Turns, cells: Cells, column: str) -> None:
        """With the turns of the user's own prompt, which may start the reply."""
        if turns and turns[-1]["role"] == "assistant":
            self.prefix = turns.pop()["content"]
        self.turns = _checked(turns, cells, column)


def read_conversation(cells: Cells, row: Row, pair: Pair | None, key: str) -> Conversation:
    if pair:
        require_characters(pair.chosen, cells.names["chosen"])
        require_characters(pair.rejected, cells.names["rejected"])
    if pair and pair.prompt:
        earlier = chat_turns(cells.values.get("question"), cells.names.get("question", "")) or []
        cells.names["question"], cells.values["question"] = cells.names["chosen"], pair.prompt_after(earlier)
    if "question" not in cells.names:
        raise BadRow(
            f"it has no question column. Its columns are {', '.join(row)}; the usual names are "
            f"{', '.join(USUAL_NAMES['question'])}. Set {key}.columns.question=NAME."
        )
    column = cells.names["question"]
    if "question" not in cells.values:
        raise BadRow(f"its {column!r} is empty. Fill in the question or remove the row.")
    is_prompt = plain_name(column) in PROMPT_COLUMNS
    turns = chat_turns(cells.values["question"], column)
    chat = Conversation([], cells.text("prefix"), is_prepared=is_prompt or turns is not None)
    if turns is None:
        turns = [{"role": "user", "content": _plain_question(cells)}]
    if turns and turns[-1]["role"] == "assistant" and not is_blank((last := turns.pop())["content"]):
        if is_prompt and FINISHED not in last and not _is_whole_reply(last["content"], cells, pair):
            require_characters(last["content"], column)
            chat.prefix = last["content"] + chat.prefix
        else:
            # Left in the prompt, it would give the answer away.
            chat.reply = last["content"]
    chat.turns = _checked(turns, cells, column)
    return chat


def with_context(chat: Conversation, cells: Cells, chosen: bool) -> str:
    """The question after the passage that it is about. `chosen` says that the user has named that column."""
    if "context" not in cells.values:
        return chat.question
    value = structure_if_any(cells.values["context"])
    passages = value if isinstance(value, list) else [value]
    is_text = all(isinstance(passage, str) for passage in passages)
    if chosen and not is_text:
        passages = [as_typed(cells.values["context"], cells.names["context"])]
    elif not chosen and (chat.is_prepared or not is_text):
        cells.forget("context")
        return chat.question
    asked = _words(chat.asked)
    missing = [passage.strip() for passage in passages if _words(passage) not in asked]
    for passage in missing:
        require_characters(passage, cells.names["context"])
    # Some passages end with their question.
    repeats = missing and _words(missing[-1]).endswith(_words(chat.question))
    return "\n\n".join(missing if repeats else [*missing, chat.question])


def _words(text: str) -> str:
    return " ".join(text.split())


def _plain_question(cells: Cells) -> str:
    column = cells.names["question"]
    question = as_typed(cells.values["question"], column)
    if plain_name(column) != "instruction":
        cells.forget("input")
    elif "input" in cells.values:
        question += "\n\n" + as_typed(cells.values["input"], cells.names["input"])
    return question


def _is_whole_reply(text: str, cells: Cells, pair: Pair | None) -> bool:
    """Whether the row shows that this turn is no beginning: it is all that the row has to grade by."""
    if pair:
        return text in (pair.chosen, pair.rejected)
    return not cells.values.keys() & {"answer", "tests", "solution"} and final_answer(text) is not None


def _checked(turns: Turns, cells: Cells, column: str) -> Turns:
    if "system" in cells.values and turns and turns[0]["role"] != "system":
        turns.insert(0, {"role": "system", "content": cells.text("system")})
    if not turns or turns[-1]["role"] != "user" or is_blank(turns[-1]["content"]):
        raise BadRow(f"its {column!r} must end with a user's question, or that and one reply.")
    for turn in turns:
        require_characters(turn["content"], column)
    return turns
