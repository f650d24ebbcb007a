"""`run_elastic`, which carries out the plans of `asyncrdzv._training`.

run       joins round after round, and leaves as `plan_exit` says
round     one call of `train`, in which a commit is prepare, vote, publish and `after_vote`
restore   the start of a round: gathers the inventories, and follows `plan_recovery`
attach    loads the objects that `train` builds anew in each round
state     `ElasticState`, through which `train` reaches its round
"""
