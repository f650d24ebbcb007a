"""`ElasticState`, its last commit, how that travels between ranks, and its checkpoints."""
