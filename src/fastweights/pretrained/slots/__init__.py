"""The slot memory, which a `Reader` and a model with `slots=` share. docs/slots.md describes it.

Each module imports only those below it.

memory      predicting with the slots, writing them, and dropping those of least worth
networks    the mixer and the gate, whose fitted weights lie beside it
search      finding the slots that bear on a prediction, and the evidence for each
table       what a slot holds
"""
