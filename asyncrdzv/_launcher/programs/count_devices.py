"""Prints how many devices there are of the kind that its argument names: gpu, xpu or any."""

import sys

if __name__ == "__main__":
    import torch

    kind = {"gpu": torch.cuda, "xpu": torch.xpu, "any": torch.accelerator}[sys.argv[1]]
    print(kind.device_count() if kind.is_available() else 0)
