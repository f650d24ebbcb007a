"""The bytes of the last commit: where a rank keeps them, and how they travel."""
