"""Secrets stay out of what is saved, and what only looks like one stays as it is."""

import pytest
from harness import MINIMAL, launch, refusal

from rlx.config.convert import from_values, to_yaml
from rlx.config.secrets import hide, hide_override, hide_value
from rlx.errors import RlxError
from rlx.launchers.preflight import check_settings


@pytest.mark.parametrize(
    "name",
    [
        "DB_PASS",
        "SSHPASS",
        "MYSQL_PWD",
        "hf_token",
        "HF_TOKEN_2",
        "SECRET_KEY_BASE",
        "apiKey",
        "GITHUB_PAT",
        "WANDB_API_KEY",
        "GPG_PASSPHRASE",
        "SLACK_WEBHOOK_URL",
        "BASIC_AUTH",
        "AZURE_CREDENTIALS",
    ],
)
def test_a_variable_is_secret_by_its_name(name):
    assert "cret" not in to_yaml(from_values({"launcher": {"env": {name: "s3 cret"}}}))


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://me:s3/cret@db:5432/mlflow",
        "https://me:123/s3@cr#et?cret@host/",
        "https://me:s3 cret@host/",
        "https://s3cret@host/",
        "mysql://db/mlflow?user=me&passwd=s3cret",
        "https://host/?access_token=s3cret&x=1",
    ],
)
def test_a_urls_password_may_hold_any_character(url):
    saved = to_yaml(from_values({"tracking": {"uri": url}, "launcher": {"env": {"https_proxy": url}}}))
    assert "s3" not in saved and "cret" not in saved
    assert "cret" not in hide_override(f"+launcher.env.https_proxy={url}")


@pytest.mark.parametrize(
    "settings",
    [
        *(
            {"launcher": {"train": {"setup": ["module load x", line]}}}
            for line in (
                "export hf_token=s3cret",
                "export A=1 DB_PASS='my s3cret'",
                "hf auth login --token s3cret",
                "tool --api-key=s3cret",
                "wandb login --relogin s3cret" + "0" * 34,
                "echo hf_s3cret" + "a" * 28 + " > token",
                "curl -H 'Authorization: Bearer s3cret' host",
                "curl -s -u me:s3cret host",
                "git clone https://me:s3/s3cret@host/repo",
            )
        ),
        {"launcher": {"container": ["run", "--password", "s3cret"]}},
        {"launcher": {"additional_parameters": {"container-env": "HF_TOKEN=s3cret"}}},
        {"trainer": {"loss": "a.py:f", "loss_options": {"api_key": "s3cret"}}},
    ],
)
def test_a_secret_that_could_not_be_hidden_is_refused(settings):
    with pytest.raises(RlxError, match="holds a secret") as refused:
        check_settings(from_values({"dataset": {"path": "mine.csv"}}, settings))
    assert "s3cret" not in str(refused.value)


@pytest.mark.parametrize(
    "line",
    [
        'export HF_TOKEN="$(cat ~/.token)" DB_PASS=$OTHER',
        "export HF_TOKEN_PATH=/me/token MAX_TOKENS=512 TOKENIZERS_PARALLELISM=false",
        "export HF_HUB_DISABLE_IMPLICIT_TOKEN=1 PROXY_BYPASS=local SSH_AUTH_SOCK=/tmp/agent",
        "pip install git+https://git.example.org:8443/repo@v1 git+ssh://git@host/repo@main",
        "git clone https://me:${GIT_TOKEN}@host/repo",
        "sort --key=2 file; tool --eos-token end answer_key=gold",
        "sqlite:////runs/me@site/mlflow.db",
        "KeyError: 'token'",
    ],
)
def test_what_only_looks_like_a_secret_stays(line):
    assert hide(line) == hide_value("NOTE", line) == line


def test_hydra_saves_no_secret_in_a_sweep_folder_of_the_users(tmp_path):
    secrets = ("+launcher.env.DB_PASS=s3cret", "tracking.uri='https://me:a/s3cret@tracking.invalid'")
    dry = ("launcher=local", "launcher.dry_run=true")
    sweep = (*MINIMAL, *secrets, *dry, "-m", f"hydra.sweep.dir={tmp_path}/sweep")
    done = launch(tmp_path / "runs", *sweep)
    saved = (tmp_path / "sweep/multirun.yaml").read_text()
    assert "experiment=smoke" in saved and "s3cret" not in saved + done.stdout + done.stderr
    stock = launch(tmp_path / "runs", *sweep, "hydra/launcher=submitit_local", check=False)
    assert "hold a secret" in refusal(stock)
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and b"s3cret" in file.read_bytes()]
