"""`launch`: the launcher's machinery, on a thread of the user's own program.

    api       the public function, and the object that it gives
    plan      its arguments, checked and turned into the launcher's options and variables
    thread    the launcher's thread and event loop, with the private etcd
    workers   a `WorkerSupervisor` whose workers come and go one by one
    call      what a worker runs if the target is a function
    preload   what a standby imports

Every worker imports this package, so it loads nothing by itself.
"""
