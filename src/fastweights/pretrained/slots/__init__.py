"""The slot memory, which a `Reader` and a model with `slots=` share. Each module imports only those below it.

memory      predicting with the slots, writing them, and dropping those of least worth
search      finding the slots that bear on a prediction, and the evidence for each
table       what a slot holds
"""
