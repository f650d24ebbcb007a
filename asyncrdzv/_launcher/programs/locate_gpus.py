"""Prints a line with the PCI addresses of the GPUs, as sysfs writes them."""

from collections.abc import Iterable
from typing import Any

if __name__ == "__main__":
    import torch

    gpus: Iterable[Any] = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    print(*(f"{g.pci_domain_id:04x}:{g.pci_bus_id:02x}:{g.pci_device_id:02x}.0" for g in gpus))
