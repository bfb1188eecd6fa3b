"""`rlx check`."""

from pathlib import Path

OWN = ("check", "experiment=smoke", "dataset=custom", "dataset.path=q.csv", "--rows=3")


def test_it_shows_prompts_what_was_dropped_and_grades(project, cli):
    with Path("q.csv").open("a") as file:
        file.write(f"{'Long. ' * 40},1\nUnanswered?,\n")
    limits = ("model.max_prompt_tokens=150", "dataset.skip_bad_rows=true", "epochs=0")
    shown = cli(*OWN, *limits, "dataset.kind=text", "dataset.prompt='Sum: {question}'")
    for line in (
        "| Sum: 0+1?<|im_end|>",
        "Rows left out: 1",
        "Too long, and so dropped: 1 of 21 (rows 20).",
        "The data's own solutions: 3 of 3 correct",
        "An empty answer: 0 of 3 correct",
        "A wrong answer: 0 of 3 correct",
        "The check found no problems.",
    ):
        assert line in shown
    assert not Path("runs").exists()


def test_it_exposes_each_sets_reward(project, cli):
    project(
        r="def pays(prompt, completion, *ids, **row):\n    return 1\ndef refuses(*all, **row):\n    return 0"
    )
    more = (
        "+dataset@eval.datasets.digits=toy",
        "+reward@rewards.digits=python",
        "rewards.digits.function=r.py:refuses",
    )
    shown = cli.refusal(
        *OWN, "reward=python", "reward.function=r.py:pays", *more, "model.max_prompt_tokens=9"
    )
    assert "For training on custom: The reward pays for nothing" in shown
    assert "For evaluation on digits: The reward refuses 3 of the data's 3 own solutions" in shown
    assert "Every prompt for training on custom is too long" in shown
