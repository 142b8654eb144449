"""Follows a worked page on a cluster: its commands must print what it shows."""

import os
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from gpuslice.sandbox.waiting import SandboxError
from tests.cluster import wait_for
from tests.docs.pages import ROOT, blocks


def patiently(check):
    """Runs `check` until it passes. On a busy machine a scrape can time out, or a program fall behind."""

    def passes():
        with suppress(AssertionError, KeyError):
            check()
            return True

    try:
        wait_for(passes, "the check to pass", 60)
    except SandboxError:
        check()


def eventually(read, expected):
    def check():
        assert read() == expected

    patiently(check)


def follow_page(cluster, page, steady):
    """Runs each command of the page. `steady` leaves out of its output what differs from run to run."""
    path = os.pathsep.join(map(str, (cluster.plane.binaries.path("kubectl").parent, Path(sys.executable).parent)))
    env = {**cluster.plane.environment(), "PATH": f"{path}{os.pathsep}{os.environ['PATH']}", "COLUMNS": "80"}

    def run(command):
        return subprocess.run(
            ["bash", "-c", f"exec 2>&1; {command}"], cwd=ROOT, env=env, capture_output=True, text=True
        )

    for step in re.split(r"^\$ ", "".join(blocks(page, "console")), flags=re.M)[1:]:
        command, _, shown = step.partition("\n")
        writes = re.search(" (apply|create|delete) ", command) and "--dry-run" not in command
        if writes and " apply " in command and "pod/" in shown:
            # A new namespace takes no pod until it has a service account, and its quota a status.
            eventually(lambda c=command: run(f"{c} --dry-run=server").returncode, 0)
        if writes:
            assert steady(run(command).stdout) == steady(shown), command
        else:
            eventually(lambda c=command: steady(run(c).stdout), steady(shown))
