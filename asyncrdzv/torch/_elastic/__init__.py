"""`run_elastic`: the loop of rounds, and all that one round consists of.

loop.Run            joins, plays a round, and decides what a failure means (`setbacks`)
round.Round         one call of `train`: the vote at each commit, and the ways out
handover.Handover   the start of a round, at which all ranks come to hold one state
holding.Holding     what this rank keeps between rounds; its `Recovery` can be swapped
run_record          what etcd knows of the state: that there is one, and who has it
"""
