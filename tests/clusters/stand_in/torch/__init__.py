"""Takes torch's place on nine nodes that share a small machine. Each of them has one GPU."""

import sys
from types import ModuleType, SimpleNamespace

cuda = xpu = accelerator = SimpleNamespace(is_available=lambda: True, device_count=lambda: 1)

for name in ("torch.distributed", "torch._dynamo"):
    sys.modules[name] = ModuleType(name)
