"""`cached_compiler.py FOLDER c++ ...` compiles each file once for all copies of the project.

A copy with any file changed or missing gets objects of its own.
"""

import hashlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path


def main(folder, *command):
    if "-c" not in command or "-MF" not in command:
        os.execvp(command[0], command)
    (source,) = (Path(word) for word in command if re.fullmatch(r"[^-].*\.cpp", word))
    target, rule = (Path(command[command.index(flag) + 1]) for flag in ("-o", "-MF"))
    flags = [word for word in command if re.match(r"-[DOfgs]", word)]
    tree = [file.read_bytes() for file in sorted(source.parent.parent.rglob("*.*"))]
    cached = Path(
        folder, hashlib.sha256(str([flags, source.parts[-2:], tree]).encode()).hexdigest()
    )
    if cached.exists():
        shutil.copyfile(cached, target)
        rule.write_text(f"{target}: {source}\n")
        return
    subprocess.run(command, check=True)
    os.replace(shutil.copyfile(target, f"{cached}.{os.getpid()}"), cached)


if __name__ == "__main__":
    main(*sys.argv[1:])
