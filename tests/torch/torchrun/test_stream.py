"""A script that streams under the real torchrun, with a checkpoint of its own."""

import json

import pytest

from tests.support import ROOT, python
from tests.torch.data.sources import Packed, undisturbed

SCRIPT = """
import json, sys
from pathlib import Path
import torch, torch.distributed as dist
from asyncrdzv.torch import ElasticStream
from tests.torch.data.sources import Packed

dist.init_process_group("gloo")
path = Path(sys.argv[1])
stream = ElasticStream(Packed, 301, lanes=3, shuffle_buffer=9, collate_fn=list, num_workers=1)
if path.exists():
    stream.load_state_dict(torch.load(path, weights_only=True))
for _, share in zip(range(6), stream):
    dist.all_gather_object(shares := [None] * dist.get_world_size(), share)
    saved = stream.state_dict()
    if dist.get_rank() == 0:
        print(json.dumps(sum(shares, [])))
        torch.save(saved, path)
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_a_stream_goes_on_at_another_size(url, tmp_path):
    (script := tmp_path / "train.py").write_text(f"import sys; sys.path[:0] = ['{ROOT}']{SCRIPT}")
    steps = []
    for size in 2, 1:
        flags = ["--rdzv-backend=asyncrdzv", f"--rdzv-endpoint={url}", f"--rdzv-id=of-{size}"]
        command = [*flags, f"--nproc-per-node={size}", script, tmp_path / "stream.pt"]
        steps += map(
            json.loads, python("-m", "torch.distributed.run", *command).stdout.splitlines()
        )
    assert steps == undisturbed(Packed, 301, 12, lanes=3, shuffle_buffer=9)
