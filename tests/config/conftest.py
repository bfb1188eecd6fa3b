import pytest


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A user's folder with 20 questions, as the working directory. Call it to write Python files."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "q.csv").write_text("question,answer\n" + "".join(f"{n}+1?,{n + 1}\n" for n in range(20)))

    def write(**files):
        for name, text in files.items():
            (tmp_path / f"{name}.py").write_text(text)

    return write
