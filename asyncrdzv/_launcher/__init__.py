"""`asyncrdzv run`: one host's launcher. It never imports torch itself.

It runs on the main thread's own event loop, and crosses the bridge as a user's program would.

    launch       sets all up, runs one of the two modes until it ends or a signal comes, and reports
    restarting   the mode for a torchrun script: the launcher is the node, and each round gets
                 new workers
    in_process   the mode for `run_elastic`: each worker is a node, and only bad ones are replaced
    supervisor   replaces those workers, for that mode and for `asyncrdzv.launch`
    own_etcd     the etcd that it runs for itself, or serves to its `guests`
    job_failure  ends the job on all hosts if the script fails on all
    worker_group this host's workers, and the standbys that will be the next ones
    children     all processes that it starts, none of which outlives it
    hook/        what runs in a Python worker before the script
    programs/    what needs torch, and so runs in a process of its own
"""
