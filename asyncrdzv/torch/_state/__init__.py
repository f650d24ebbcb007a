"""The live objects of an `ElasticState`: reading them, and loading a saved state into them."""
