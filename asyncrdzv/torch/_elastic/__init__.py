"""`run_elastic`: the loop of rounds, the vote at a commit, and preemption."""
