"""These tests need root and Slurm, and take minutes. Only `make test-clusters` collects them."""

import os

collect_ignore_glob = [] if os.environ.get("TEST_CLUSTERS") else ["*"]
