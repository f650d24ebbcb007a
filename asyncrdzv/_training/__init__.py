"""What the ranks of `run_elastic` tell each other, and what they decide from it.

There is no torch here, no I/O and no clock. `asyncrdzv.torch._loop` carries the plans out.
"""
