"""A copy of a tenant in memory, as arrays, so that a search is a few vector operations and not a query."""
