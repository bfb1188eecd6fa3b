"""The names of splits, and of the tables that a run keeps them in."""

# The split of a file, or of files whose names say nothing.
UNNAMED = ""
# Each split's files.
Splits = dict[str, list[str]]

_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}


def usual_split(word: str) -> str | None:
    """`train`, `validation` or `test`, if the word means one of them."""
    return _WORDS.get(word.strip().lower())


def table_name(evaluates: bool, dataset: str | None = None) -> str:
    """Each evaluation set has a table. The training sets share one, in which they follow each other."""
    if not evaluates:
        return "train"
    return f"eval-{dataset}" if dataset else "eval"
