"""This folder is on a worker's `PYTHONPATH` while its interpreter starts. Add nothing to it."""
