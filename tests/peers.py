"""Asking the reference libraries, which live in an environment of their own."""

import json
import os
import subprocess
from pathlib import Path

PYTHON = os.environ.get("PEERS_PYTHON", str(Path(__file__).parents[1] / ".venv-peers/bin/python"))


def ask(script, **given):
    """Runs `script` with `given` as its variables, and returns its variable `answer`."""
    program = f"import json, sys\nglobals().update(json.load(sys.stdin))\n{script}\nprint()\nprint(json.dumps(answer))"
    done = subprocess.run([PYTHON, "-c", program], input=json.dumps(given), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return json.loads(done.stdout.splitlines()[-1])
