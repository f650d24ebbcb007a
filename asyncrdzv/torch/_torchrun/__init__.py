"""The backend for torchrun: its handler, its settings, and when its workers restart."""
