"""Site files and choices, as people type them."""

import re

import pytest
from needs import ROOT
from omegaconf import OmegaConf

from rlx.config.compose import HandwrittenConfigs, compose
from rlx.config.convert import flatten
from rlx.config.site import site_settings
from rlx.config.typed import as_typed
from rlx.errors import RlxError


@pytest.fixture
def site(tmp_path, monkeypatch):
    for name, value in {"RLX_SITE": tmp_path / "site.yaml", "SCRATCH": "/fast", "HOME": "/home/me"}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setenv("MY_TOKEN", "s3cret")
    monkeypatch.delenv("UNSET", raising=False)

    def read(text, encoding="utf-8"):
        (tmp_path / "site.yaml").write_text(text, encoding=encoding)
        return flatten(site_settings())

    return read


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("timeout_min: 12:00:00", 720),
        ("timeout_min: '00:30:01'", 31),
        ("timeout_min: 1-12", 2160),
        ("timeout_min: 2-00:30:00", 2910),
        ("timeout_min: 060", 60),
        ("mem_gb: 64G", 64),
        ("account: 0123", "0123"),
        ("account: 1_000", "1_000"),
        ("constraint: 12.10", "12.10"),
        ("partition: no", "no"),
        ("qos: 2024-01-01", "2024-01-01"),
        ("env: {CUDA: 12.10}", "12.10"),
        ("env: {TOKENIZERS_PARALLELISM: false}", "false"),
        ("env: {HF_HOME: $SCRATCH/hf}", "/fast/hf"),
        ("env: {LIBS: '~/a:${SCRATCH}/b:~/c'}", "/home/me/a:/fast/b:/home/me/c"),
        ("env: {PRICE: '\\$SCRATCH'}", "$SCRATCH"),
        ("env: {NOTE: not in $SCRATCH}", "not in $SCRATCH"),
        ("env: {DB_PASS: pa$HOME}", "pa$HOME"),
        ("env: {HF_TOKEN: $MY_TOKEN}", "s3cret"),
        ("additional_parameters: {begin: 16:00:00}", "16:00:00"),
        ("additional_parameters: {reservation: 0123}", "0123"),
        ("additional_parameters: {wckey: 12.10}", "12.10"),
        ("additional_parameters: {exclusive: true}", True),
        ("setup: cd $SCRATCH", ["cd $SCRATCH"]),
        (
            "container: apptainer exec -B $SCRATCH ~/a.sif",
            ["apptainer", "exec", "-B", "/fast", "/home/me/a.sif"],
        ),
        ("container: [sh, -c, 'cd /tmp/$UNSET; \"$@\"']", ["sh", "-c", 'cd /tmp/$UNSET; "$@"']),
    ],
)
def test_a_value_means_what_was_meant(site, typed, meant):
    (found,) = site(f"launcher:\n  {typed}\n").values()
    assert (found, type(found)) == (meant, type(meant))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_anchors_empty_sections_and_the_sandboxs_folders(site, encoding):
    text = (
        "runs_dir: ${SCRATCH}/my runs\r\ntracking:\r\n  # uri: later\r\n"
        "reward: {sandbox: {readable: [~/spack]}}\r\n"
        "launcher:\r\n  grade: &cpu {partition: cpu, mem_gb: 8}\r\n  prepare: {<<: *cpu, mem_gb: 16}\r\n"
    )
    assert site(text, encoding) == {
        "runs_dir": "/fast/my runs",
        "reward.sandbox.readable": ["/home/me/spack"],
        "launcher.grade.partition": "cpu",
        "launcher.grade.mem_gb": 8,
        "launcher.prepare.partition": "cpu",
        "launcher.prepare.mem_gb": 16,
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("launcher:\n  timeout_min: 12:00", "timeout_min must be minutes"),
        ("launcher:\n  signal_delay_s: 5:00", "must be a whole number"),
        ("launcher: {qos: a}\nlauncher: {account: b}", "launcher is set on line 1 already"),
        ("launcher:\n  env: {A: 1, A: 2}", "launcher.env.A is set on line 2 already"),
        ("\nruns_dir: $UNSET/runs", "uses $UNSET, which is not set"),
        ("\nruns_dir: /scratch/$(whoami)", "no other shell syntax"),
        ("\nruns_dir: ~", "has no value"),
        ("launcher:\n  account:lab", "a space after the colon"),
        ("launcher:\n  account: \u201clab\u201d", "curly quote"),
        ("launcher:\n  setup: [echo a: b]", "Put it in quotes"),
        ("launcher:\n  env: {HEADER: $MY_TOKEN}", "saved with the secret $MY_TOKEN"),
        ("launcher:\n\tqos: a", "indented with a tab"),
        ("\nruns_dir:\u00a0/a\nlauncher: {}", "no-break space"),
        ("\nlauncher.qos: a", "nested lines"),
        ("reward:\n  scale: 2", "a site file holds only"),
    ],
)
def test_what_is_ambiguous_gets_its_line(site, text, message):
    with pytest.raises(RlxError, match=rf"site\.yaml, line 2: .*{re.escape(message)}") as refused:
        site(text)
    assert "s3cret" not in str(refused.value)


def test_a_users_choice_and_the_command_line_are_read_likewise(site, tmp_path, monkeypatch):
    site("reward: {sandbox: {readable: [/opt/spack]}}")
    monkeypatch.setenv("RLX_CONFIG_DIR", str(tmp_path))
    for folder in ("experiment", "dataset"):
        (tmp_path / folder).mkdir()
    (tmp_path / "dataset/mine.yaml").write_text(
        "name: 1.10\npath: $SCRATCH/${seed}.csv\ncolumns: {answer: no}"
    )
    (experiment := tmp_path / "experiment/mine.yaml").write_text(
        "# @package _global_\nseed: 010\nlauncher: {timeout_min: 1:30:00, setup: ['. ${HOME}/env.sh']}\n"
        "trainer: {lr: 1e-5, loss_options: {beta: 0.10}}",
        encoding="utf-8-sig",
    )
    typed = ["launcher.account=12.10", "launcher.train.timeout_min=12:00:00", "runs_dir=$SCRATCH/runs"]
    cfg = compose(["experiment=mine", "dataset=mine", "reward=math", *typed])
    assert (cfg.dataset.name, cfg.dataset.path, cfg.dataset.columns.answer) == ("1.10", "/fast/10.csv", "no")
    assert (cfg.launcher.timeout_min, cfg.launcher.setup) == (90, [". ${HOME}/env.sh"])
    assert (cfg.trainer.lr, cfg.trainer.loss_options) == (1e-5, {"beta": 0.1})
    assert (cfg.launcher.account, cfg.launcher.train.timeout_min, cfg.runs_dir) == (
        "12.10",
        720,
        "/fast/runs",
    )
    assert cfg.reward.sandbox.readable == ["/opt/spack"]
    assert as_typed("+launcher.env.CUDA=12.10,12.x,true") == "+launcher.env.CUDA='12.10',12.x,'true'"
    assert as_typed("model.revision=12345e6") == "model.revision='12345e6'"
    experiment.write_text("# @package _global_\nseed: 1\nseed: 2")
    with pytest.raises(RlxError, match=r"mine\.yaml, line 3: seed is set on line 2 already"):
        compose(["experiment=mine"])


def test_rlxs_own_choices_are_read_as_omegaconf_reads_them():
    source = HandwrittenConfigs("main", f"rlx://{ROOT / 'conf'}")
    for file in (ROOT / "conf").rglob("*.yaml"):
        ours = source.load_config(str(file.relative_to(ROOT / "conf"))).config
        assert repr(ours) == repr(OmegaConf.load(file)), file
