"""examples/finetune_gpt2.py, with a tiny model."""

import importlib.util
import os
import re
import runpy
import signal
import sys

import pytest
from torch.optim.optimizer import register_optimizer_step_post_hook

from tests.support import CHECKS, ROOT
from tests.torch.nodes import die, starter

TEXT = "one two three four five six seven eight " * 16


def tiny_model(pipe, folder):
    import tokenizers
    import transformers

    words = {word: number for number, word in enumerate(sorted(set(TEXT.split())))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "one"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    sizes = {"vocab_size": 8, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)


def worker(pipe, url, folder, dies):
    def count(*_, steps=iter(range(10))):  # noqa: B008
        if next(steps, None) is None:
            die()

    if dies:
        register_optimizer_step_post_hook(count)
    os.chdir(folder)
    os.dup2(os.open("log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    options = "--model=tiny --context=8 --batch-size=4 --epochs=12 --rate=0.02 --min-nodes=2"
    sys.argv[1:] = [url, "text", *options.split()]
    runpy.run_path(ROOT / "examples/finetune_gpt2.py")
    model = sys.modules["transformers"].AutoModelForCausalLM.from_pretrained("finetuned/model")
    tokenizer = sys.modules["transformers"].AutoTokenizer.from_pretrained("finetuned/model")
    return tokenizer.decode(
        model(**tokenizer("one two", return_tensors="pt")).logits[0, -1].argmax()
    )


@pytest.mark.slow
def test_it_learns_the_text_through_a_crash_and_an_arrival(url, tmp_path):
    if not importlib.util.find_spec("transformers"):
        pytest.skip("needs transformers")
    (tmp_path / "text").write_text(TEXT)
    with starter() as start:
        start(tiny_model, tmp_path / "tiny").recv()
        victim, survivor = (start(worker, url, tmp_path, dies) for dies in (True, False))
        assert victim.exit_code() == -signal.SIGKILL
        newcomer = start(worker, url, tmp_path, False)
        assert [survivor.recv(), newcomer.recv()] == ["three"] * 2
    assert re.search(r"round 2, world size 2.* 10/48", (tmp_path / "log").read_text())
    assert not CHECKS.search((tmp_path / "log").read_text())
    assert (tmp_path / "finetuned/checkpoints/commit-0000000048").is_dir()
