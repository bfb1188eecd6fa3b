"""Run directories with made-up outputs, for tests of bookkeeping that no model needs to take part in."""

from unittest import mock

from rlx.config.convert import from_values
from rlx.config.identity import identity
from rlx.runs.checkpoints import CHECKPOINT
from rlx.runs.directory import Pins, Run
from rlx.runs.launch import Launch
from rlx.runs.metrics import METRICS, TOTALS
from rlx.runs.publish import discard, publishing, write_json
from rlx.runs.shards import write_shard
from rlx.trajectory import Completion, Grade, Trajectory

IDLE = {"train/reward": 0, "train/accuracy": 0, "train/steps": 0}
# Each shard's completions. A text's reward is its place here.
TEXTS = ["\x1b[2J\x1b]0;title\x07\x9b\u202e", "<script>alert(1)</script></pre>", "=1+1\n[bold]é[/bold]"]


def new_launch(folder, label="", **settings):
    base = {"dataset": {"name": "toy"}, "eval": {"every": 1, "variants": {"greedy": {"temperature": 0}}}}
    cfg = from_values(base, {"rollout": {"shards": 2}}, settings)
    pins = Pins(identity=identity(cfg, {}), digests={}, models={}, data={}, reward_sources={})
    (tasks := folder.parent / f".tasks-{folder.name}").mkdir(parents=True)
    run = Run.create(folder, cfg, pins, tasks, "sweep", label)
    with mock.patch("rlx.runs.launch.copy_code"):
        return Launch.claim(run, None, cfg, launcher="local")


def publish(launch, unit, *, state=True, accuracy=0.5, loss=1.0, measured=None):
    run, epoch = launch.run, unit.stage.epoch
    if unit.stage.name == "train":
        for folder in [run.weights(epoch), run.state(epoch)][: 1 + state]:
            with publishing(folder) as draft:
                (draft / "model.safetensors").write_bytes(b"tensors")
    with publishing(run.output(unit), run.input_ids(unit)) as draft:
        trains = unit.stage.name == "train"
        write_json(draft / METRICS, {"train/loss": loss / epoch} | IDLE | (measured or {}) if trains else {})
        write_json(draft / CHECKPOINT, {"with_state": state})
        write_json(draft / TOTALS, {"greedy/": {"samples": 10, "accuracy": 10 * accuracy}})
        if unit.stage.shards:
            write_shard(draft, _trajectories(unit), graded=unit.stage.kind != "sample")


def republish(launch, unit, name, value):
    folder = launch.run.output(unit)
    kept = {file.name: file.read_bytes() for file in folder.iterdir() if file.name != "_manifest.json"}
    discard(folder)
    with publishing(folder) as draft:
        for each, content in kept.items():
            (draft / each).write_bytes(content)
        write_json(draft / name, value)


def _trajectories(unit):
    return [
        Trajectory(
            task=unit.shard,
            task_id=f"task/{unit.shard}",
            sample=place,
            prompt_ids=[1],
            prompt="<b>asked</b>",
            completion=Completion(tokens=[2]),
            versions=[unit.stage.weights],
            text=text,
            variant="greedy" if unit.stage.evaluates else None,
            grade=Grade(reward=place, correct=place == 2, verdict="passed" if place == 2 else "wrong"),
        )
        for place, text in enumerate(TEXTS)
    ]


def advance(launch, through, *, states=None, accuracy=None, skip=lambda unit: False, **metrics):
    """Publish all that is pending, up to the end of epoch `through`."""
    for unit in launch.pending():
        epoch = unit.stage.epoch
        if epoch <= through and not skip(unit):
            score = (accuracy or {}).get(epoch, 0.5)
            publish(launch, unit, state=states is None or epoch in states, accuracy=score, **metrics)
