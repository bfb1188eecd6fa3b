"""The folder that programs write in, where anything may be found: unreadable, huge or endlessly nested."""

import subprocess
from pathlib import Path

MAX_ENTRIES = 1000


def is_overfull(folder: Path, max_bytes: int) -> bool:
    waiting, entries, size = [folder], 0, 0
    while waiting:
        try:
            for path in waiting.pop().iterdir():
                entries, size = entries + 1, size + path.lstat().st_size
                if entries > MAX_ENTRIES or size > max_bytes:
                    return True
                if path.is_dir() and not path.is_symlink():
                    waiting.append(path)
        except (FileNotFoundError, NotADirectoryError):
            # The program is still at work.
            continue
        except OSError:
            # What cannot be measured could hide anything.
            return True
    return False


def empty(folder: Path) -> None:
    # shutil.rmtree recurses, and fails on deep or unreadable trees.
    if any(folder.iterdir()):
        subprocess.run(["chmod", "-R", "u+rwX", folder], check=True)
        subprocess.run(["find", folder, "-mindepth", "1", "-delete"], check=True)
