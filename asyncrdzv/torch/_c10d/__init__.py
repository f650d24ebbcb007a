"""The adapters to torch.distributed: its store, its URL schemes and its process group."""
