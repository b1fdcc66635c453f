"""What models are trained and tested on: text as tokens, recall problems in a haystack, and probes."""
