"""What the two `ElasticTrainer`s share. It imports neither framework."""
