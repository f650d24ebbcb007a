"""What torchrun's backend and our launcher have in common. None of it needs torch.

An agent is either of the two: a node that starts workers for each round.
"""
