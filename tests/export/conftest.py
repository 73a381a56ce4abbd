import pytest
from small_datasets import *  # noqa: F403


@pytest.fixture
def export(cli):
    def run(format, *flags, input="in", output="x", exit=0):
        ran = cli("export", f"--input={input}", f"--output={output}", f"--format={format}", *flags, exit=exit)
        return ran.err

    return run
