"""`ElasticState`, its copy as of the last commit, and how it travels between ranks."""
