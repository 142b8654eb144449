import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[3]
LIMIT = [sys.executable, "-m", "gpuslice", "limit"]
MIB = 2**20


def environment(variables):
    return {**os.environ, "PYTHONPATH": str(ROOT), **variables}


def limit(*arguments, env, stdin="", program=LIMIT):
    line = [*program, *map(str, arguments)]
    return subprocess.run(line, env=environment(env), input=stdin, capture_output=True, text=True, timeout=280)


def start(*arguments, env, **options):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([*LIMIT, *map(str, arguments)], env=environment(env), text=True, **pipes, **options)


def is_running(pid):
    return Path(f"/proc/{pid}").exists()
