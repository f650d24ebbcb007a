"""Training under torchft."""

from datetime import timedelta

import torch.distributed as dist


def steps(model, optimizer, backward, lighthouse, address, patience):
    """Trains for ever, and yields the manager after each committed step.

    With no `patience`, the timeouts are torchft's own.
    """
    from torchft import Manager, ProcessGroupGloo

    parts = {"model": model, "optimizer": optimizer}
    timeout = {"timeout": timedelta(seconds=patience)} if patience else {}
    store = dist.TCPStore(address, 0, is_master=True, wait_for_workers=False)
    manager = Manager(
        pg=ProcessGroupGloo(**timeout),
        state_dict=lambda: {name: part.state_dict() for name, part in parts.items()},
        load_state_dict=lambda new: [parts[name].load_state_dict(new[name]) for name in parts],
        min_replica_size=2,
        rank=0,
        world_size=1,
        store_addr=address,
        store_port=store.port,
        lighthouse_addr=lighthouse,
        replica_id=address,
        hostname=address,
        **timeout,
    )
    while True:
        manager.start_quorum()
        optimizer.zero_grad()
        backward(model)
        # Its DDP wrapper fails an assertion when a peer goes.
        for work in [manager.allreduce(each.grad) for each in model.parameters()]:
            work.wait()
        if manager.should_commit():
            optimizer.step()
            yield manager
