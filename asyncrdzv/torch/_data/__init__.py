"""Data whose place does not depend on the world size."""
