"""`fastweights train`. `run` decides what is due, `prepared` stores its inputs, and `fit` trains it."""
