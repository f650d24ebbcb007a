"""Real fine-tuning ends as an undisturbed process does, whatever the ranks go through."""

import pytest
import torch

from tests.support import CHECKS

REGROUP, GROW, SHRINK, TO_ONE = "regroup", (2, 3), (3, 2), (2, 1)
ANY, RESTARTS = [REGROUP, SHRINK], [SHRINK, TO_ONE]

#: For each setup: the ways that it must go through, and those of them that `make test` tries.
SETUPS = {
    "hugging_face": {
        "mixtral": (ANY, [TO_ONE]),
        "qwen_with_a_routers_loss": (ANY, []),
        "vit": (ANY, []),
        "llava": (ANY, []),
        "lora_and_a_layer": (ANY, [(1, 1)]),
        "added_adapter": (ANY, []),
        "partial_state_dict": (ANY, []),
        "static_graph": (ANY, []),
        "unfreezing": (ANY, []),
        "fsdp": ([GROW, *RESTARTS], [TO_ONE]),
        "fsdp_in_shards": (RESTARTS, []),
        "fsdp_with_an_unused_layer": (RESTARTS, []),
        "fsdp_with_lora": (RESTARTS, []),
        "fsdp_with_lora_in_shards": (RESTARTS, []),
        "fsdp_with_unfreezing": (RESTARTS, []),
        "fsdp_with_checkpointing": (RESTARTS, []),
        "sft": (ANY, [TO_ONE]),
        "sft_with_lora": (ANY, []),
        "sft_without_padding": (ANY, []),
        "sft_with_fsdp": (RESTARTS, []),
        "dpo": (ANY, []),
        "dpo_with_lora": (ANY, []),
        "dpo_with_fsdp": (RESTARTS, []),
        "reward": (ANY, []),
        "orpo": (ANY, []),
        "cpo": (ANY, []),
        "stream": (ANY, [REGROUP]),
        "iterable_dataset": (ANY, []),
        "sft_on_an_iterable_dataset": (ANY, []),
        "sft_on_a_stream": (ANY, []),
        "fsdp_on_a_stream": (RESTARTS, []),
    },
    "lightning": {
        "callbacks_that_change_weights": (ANY, []),
        "callbacks_that_watch": (ANY, []),
        "tqdm_bar": (ANY, []),
        "averaging_each_epoch": (ANY, []),
        "unfreezing": (ANY, []),
        "unfreezing_a_static_graph": (ANY, [TO_ONE]),
        "static_graph": (ANY, []),
        "other_ddp_options": (ANY, []),
        "double_precision": (ANY, []),
        "failing_after_a_checkpoint": (ANY, []),
        "partial_state_dict": (ANY, []),
        "line_search": (ANY, []),
        "stream": (ANY, []),
        "iterable_dataset": (ANY, []),
        "stream_in_epochs": (ANY, []),
        "fsdp_on_a_stream": (RESTARTS, []),
        "zero": (RESTARTS, []),
        "fsdp": ([GROW, *RESTARTS], []),
        "fsdp_with_whole_checkpoints": (RESTARTS, []),
        "fsdp_with_unfreezing": (RESTARTS, []),
    },
}


def cases():
    for framework, setups in SETUPS.items():
        for name, (ways, quick) in setups.items():
            if quick:
                yield pytest.param(framework, name, quick, id=f"{framework}-{name}")
            rest = [way for way in ways if way not in quick]
            slow = {"id": f"{framework}-{name}-further", "marks": pytest.mark.slow}
            yield pytest.param(framework, name, rest, **slow)


@pytest.mark.parametrize(("framework", "name", "ways"), list(cases()))
def test_a_setup_gives_the_undisturbed_result(new_job, framework, name, ways):
    job = new_job(None)
    code = (
        f"from tests.trainers import stages, {framework}_setups as setups\n"
        f"stages.check(setups.{name}, {str(job.folder)!r}, {job.url!r}, {ways})"
    )
    assert not CHECKS.search(job.check(code))


@pytest.mark.slow
@pytest.mark.parametrize("framework", SETUPS)
def test_fsdp_loses_no_step_when_a_launcher_preempts_a_host(new_job, framework):
    job = new_job(None)
    folder = str(job.folder)
    imports = f"from tests.trainers import stages, {framework}_setups as setups\n"
    for name in "ab":
        code = f"{imports}stages.preempted(setups.fsdp, {folder!r}, {name!r})"
        job.launch_code("run", name, code, 1, 2)
    job.check(
        f"{imports}import torch; "
        f"torch.save(stages.undisturbed(setups.fsdp, {folder!r}), {folder!r} + '/check.pt')"
    )

    torch.testing.assert_close(*job.results("a", "check"), atol=2e-5, rtol=1e-4)
    steps = dict.fromkeys((job.folder / "steps-a").read_text().splitlines())
    assert list(steps) == [f"{step} {2 if step < 5 else 1}" for step in range(12)]
