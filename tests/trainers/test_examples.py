"""The examples with a tiny model, and the command that the page on Accelerate shows."""

import itertools
import json
import re
import shlex

import pytest

from tests.support import CHECKS, ROOT

WORDS = ["one", "two", "three", "four", "five", "six", "seven"]


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["transformers", "lightning", "accelerate", "sft"])
def test_an_example_learns_its_text_on_two_hosts(new_job, framework):
    job = new_job(None)
    text, tiny, output = (str(job.folder / name) for name in ("text", "tiny", "output"))
    lengths = itertools.islice(itertools.cycle(range(3, 8)), 32)
    lines = [" ".join(WORDS[:length]) for length in lengths]
    lines = [json.dumps({"text": f"{line} "}) for line in lines] if framework == "sft" else lines
    (job.folder / "text").write_text("\n".join(lines))
    prepare = f"from tests.trainers.texts import save_gpt; save_gpt({tiny!r}, {WORDS})"
    assert job.run("prepare", prepare).wait() == 0, job.outputs()

    command = [text, f"--model={tiny}", f"--output={output}", "--epochs=10", "--rate=0.02"]
    command += ["--in-process"] * (framework != "accelerate")
    code = (
        "import importlib, runpy, sys, asyncrdzv.transformers\n"
        "importlib.reload(asyncrdzv.transformers)\n"
        f"sys.argv[1:] = {command}\n"
        f"runpy.run_path('{ROOT}/examples/finetune_{framework}.py')"
    )
    hosts = [job.launch_code("run --in-process", name, code, 2, 2) for name in "ab"]
    assert [host.wait() for host in hosts] == [0, 0], job.outputs()
    assert not any(CHECKS.search(host.output) for host in hosts), job.outputs()

    ask = (
        f"from tests.trainers.texts import next_word; print(next_word('{output}/model', 'one two'))"
    )
    assert job.run("ask", ask).wait() == 0, job.outputs()
    assert job.outputs("ask").split()[-1] == "three"


@pytest.mark.slow
def test_accelerate_launch_is_elastic_with_the_pages_command(new_job):
    job = new_job(None)
    page = (ROOT / "docs/adapters.md").read_text().replace("\\\n", "")
    variables, flags = re.search(r"export (.*)\naccelerate launch (.*) train.py", page).groups()
    env = dict(each.split("=") for each in variables.split()) | {"PET_RDZV_ENDPOINT": job.url}
    worker = 'echo "$TORCHELASTIC_RUN_ID has $WORLD_SIZE"; [ $WORLD_SIZE = 16 ] || exec sleep 200'
    command = [*shlex.split(flags), "--no_python", "sh", "-c", worker]
    code = f"import sys, accelerate.commands.launch as it; sys.argv[1:] = {command}; it.main()"

    first = job.run("first", code, env)
    first.wait_for_output("gpt has 8")
    second = job.run("second", code, env)
    assert [first.wait(), second.wait()] == [0, 0], job.outputs()
    assert job.outputs().count("gpt has 16") == 16
