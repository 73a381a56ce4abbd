"""Checks that gcloud will be able to reach the workers, before any of them is billed."""

import os
import subprocess

from jaxenc.errors import RequestError

_KEY = "~/.ssh/google_compute_engine"
_SECONDS = 20


def require_usable(*, several_hosts: bool) -> None:
    """What can't be found out, for want of an agent or of ssh's own programs, is left to gcloud."""
    key = os.path.expanduser(_KEY)
    exists = os.path.exists(key)
    agent = _run("ssh-add", "-l")
    held = agent.stdout.split() if agent and agent.returncode == 0 else []
    if exists:
        described = _run("ssh-keygen", "-l", "-f", key)
        words = described.stdout.split() if described and described.returncode == 0 else []
        if len(words) < 2 or words[1] in held:  # The second word is the key's fingerprint.
            return
    if held and several_hosts:
        create = "" if exists else f"`ssh-keygen -t rsa -f {_KEY}`, then "
        raise RequestError(
            "your ssh agent holds other keys but not gcloud's, so gcloud would refuse to copy files to the "
            f"workers. Run {create}`ssh-add {_KEY}`"
        )
    unlocked = _run("ssh-keygen", "-y", "-P", "", "-f", key) if exists else None
    if unlocked and unlocked.returncode and "passphrase" in unlocked.stderr:
        raise RequestError(
            f"gcloud's ssh key has a passphrase, which a launch can't ask for. Run `ssh-add {_KEY}`, "
            'after `eval "$(ssh-agent)"` if no agent is running'
        )


def _run(*words: str) -> subprocess.CompletedProcess[str] | None:
    try:
        return subprocess.run(
            words,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
