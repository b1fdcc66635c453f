"""Recall: from a query to its hits. `recall` has the steps."""
