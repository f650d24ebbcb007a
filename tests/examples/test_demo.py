import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import CHECKS

DEMO = Path(__file__).parents[2] / "examples" / "demo.py"


def demo(*arguments):
    return subprocess.run([sys.executable, DEMO, *arguments], capture_output=True, text=True)


@pytest.mark.slow
def test_the_loss_falls_through_a_crash_a_replacement_and_a_lost_host():
    done = demo()
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Traceback" not in done.stdout + done.stderr
    assert not CHECKS.search(done.stdout + done.stderr)
    acts = re.split(r"\*\*\* killing", done.stdout)
    losses = [
        [float(loss) for loss in re.findall(r"step +\d+  loss (\d+\.\d+)", act)] for act in acts
    ]
    assert losses[0][0] > losses[0][-1] > losses[1][-1] > losses[2][-1]
    assert int(re.search(r"rank 2 of 3, from step (\d+)", acts[1])[1]) >= 199
    assert int(re.search(r"rank 0 of 2, from step (\d+)", acts[2])[1]) >= 299


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (b"tiny", "has only 4 characters"),
        (bytes(range(256)) * 9, "not UTF-8 text"),
    ],
    ids=["missing", "empty", "tiny", "binary"],
)
def test_a_bad_file_gets_one_clear_line(tmp_path, content, message):
    file = tmp_path / "my text.txt"
    if content is not None:
        file.write_bytes(content)
    done = demo(file)
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    assert message in line
    assert "my text.txt" in line
