"""`fastweights compare`: models against each other, on the same tasks. Start reading at `run.py`."""
