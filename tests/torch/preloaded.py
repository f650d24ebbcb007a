"""What the fork server imports once, for all the nodes that it starts."""

import gc

import torch._dynamo
import torch.distributed.checkpoint
import torch.distributed.fsdp  # noqa: F401

import asyncrdzv.torch  # noqa: F401
import tests.torch.nodes  # noqa: F401

gc.freeze()  # Or a node's first full collection would copy every page of these modules.
