"""Text and tasks to train and test on: users' files as documents, tokens on disk, and recall problems."""
