"""Writes the calculator study's tasks, and gives SmolLM2 the supervised warm start that all its runs share.

    python benchmarks/learning/calculator.py [OVERRIDE ...]

The warm start has products of two-digit numbers. Where the tool is listed, half of them are answered through
a call and half without one. So it shows how to call, and leaves it to the rewards to show that a call pays.
"""

import json
import random
import runpy
import subprocess
import sys
from pathlib import Path

from transformers.utils import get_json_schema

from rlx.environments.calls import results_as_text, with_tool_list

ROOT = Path(__file__).resolve().parents[2]
FOLDER = ROOT / "runs/learning/calculator"
TOOL = runpy.run_path(str(ROOT / "examples/environments/calculator.py"))["calculate"]
SETTINGS = """model=smollm trainer=sft launcher=local dataset=custom dataset.kind=text eval.tasks=0
dataset@eval.dataset=toy epochs=1 trainer.steps_per_epoch=20 trainer.lora.rank=8 trainer.lr=1.5e-3"""
# Of each kind: a call, a bare answer beside the tool, and a bare answer where there is no tool.
DEMONSTRATIONS = 20


def products(count: int, digits: int) -> list[tuple[str, str]]:
    numbers = range(10 ** (digits - 1), 10**digits)
    drawn = random.Random(digits).sample(range(len(numbers) ** 2), count)
    pairs = [(numbers[each // len(numbers)], numbers[each % len(numbers)]) for each in drawn]
    return [(f"{a} * {b}", str(a * b)) for a, b in pairs]


def question(expression: str) -> str:
    return f"What is {expression}?"


def chats(expression: str, answer: str, *, has_tool: bool, calls: bool) -> list[list[dict[str, str]]]:
    """Each is trained on its last message."""
    asked = [{"role": "user", "content": question(expression)}]
    answered = {"role": "assistant", "content": answer}
    if has_tool:
        asked = with_tool_list(asked, [get_json_schema(TOOL)], system=None)
    if not calls:
        return [[*asked, answered]]
    call = json.dumps({"name": TOOL.__name__, "arguments": {"expression": expression}})
    first = [*asked, {"role": "assistant", "content": f"<tool_call>\n{call}\n</tool_call>"}]
    return [first, [*first, {"role": "user", "content": results_as_text([{"content": answer}])}, answered]]


def write(name: str, rows: list[dict[str, object]]) -> Path:
    file = FOLDER / f"{name}.jsonl"
    file.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return file


def main() -> None:
    FOLDER.mkdir(parents=True, exist_ok=True)
    write("tasks", [{"question": question(text), "answer": answer} for text, answer in products(1000, 4)])
    rows: list[dict[str, object]] = [
        {"messages": chat}
        for number, each in enumerate(products(3 * DEMONSTRATIONS, 2))
        for chat in chats(*each, has_tool=number % 3 < 2, calls=number % 3 == 0)
    ]
    own = [f"dataset.path='{write('demonstrations', rows)}'", f"rollout.tasks={len(rows)}"]
    own += [f"runs_dir='{FOLDER}'", "name=warm-start"]
    subprocess.run(
        [sys.executable, "launch.py", *SETTINGS.split(), *own, *sys.argv[1:]], cwd=ROOT, check=True
    )


if __name__ == "__main__":
    main()
