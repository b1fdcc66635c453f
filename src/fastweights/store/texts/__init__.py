"""What the store reads in a text without a model: its terms, times, speaker, secrets and passages."""
