"""Checkpoints: their folder, their files, and the thread that writes them."""
