"""Models against each other, on the same tasks. The public way in is `fastweights compare`.

Start reading at `run.py`.

    run        trains whatever the output folder lacks, in one process or several
    settings   the options, and their checks
    tasks      probes, text and needles, as samples to train on and to score
    sequences  tasks that are learned one after another, and the measures of forgetting
    labelled   texts with labels, from CSV or JSON
    models     our models and transformers' baselines, at equal parameters; a trained model
    learners   a model with its method and the settings to search; the classifiers
    methods    fine-tuning, replay and EWC
    trial      one model trained on one task, at one point of its search and one seed, and its result's file
    search     the points and seeds that a model still needs on a task
    report     the tables
    plot       their picture
"""
