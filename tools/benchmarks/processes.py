"""Measurements that need a process of their own."""

import json
import os
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any


def json_from(command: Sequence[str], **variables: str) -> Any:
    """What it prints on its last line, with these environment variables added."""
    done = subprocess.run(command, env=os.environ | variables, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def kept(file: Path, measure: Callable[[], Any]) -> Any:
    """What the file holds already is not measured again."""
    if not file.exists():
        file.write_text(json.dumps(measure()))
    return json.loads(file.read_text())
