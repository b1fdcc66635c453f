"""The laboratory, which trains and measures models. Its public interface is the command line.

samples    what models are trained and tested on
training   `fastweights train`
evals      `fastweights eval`
compare    `fastweights compare`
timing     `fastweights bench`
demo       `fastweights demo`
"""
