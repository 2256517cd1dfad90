"""Newton-Schulz: the iteration, its tables and its symmetric products."""
