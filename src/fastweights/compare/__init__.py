"""Models against each other, on the same tasks. The public way in is `fastweights compare`.

Start reading at `run.py`.

    run        trains whatever the output folder lacks, in one process or several
    settings   the options, and their checks
    tasks      probes, text and needles, as samples to train on and to score
    models     our models and transformers' baselines, at equal parameters
    trial      one model trained on one task, at one rate and seed, and the file of its result
    search     the learning rates and seeds that a model still needs on a task
    report     the tables and the plot
"""
