"""Recall tasks, for training and for evaluation alike."""

BABI_TASKS = ("qa1", "qa2", "qa3", "qa4", "qa5")
