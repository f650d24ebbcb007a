"""With this folder on `PYTHONPATH`, a Python has no torch, and its standbys are ready at once."""

raise ModuleNotFoundError("No module named 'torch'", name="torch")
