"""From text to a trained model. The public way in is `fastweights train`, and nothing here is exported.

Start reading at `run.py`.

    run           decides whether a run is new, resumed or finished
    settings      the options, and their checks
    code          the user's own tasks, memory, rule or mixers
    folder        the run's folder: its lock, `run.json` and `metrics.json`
    old_formats   the runs of earlier releases
    origin        what a run starts from: a config, a base with a memory, or a trained model
    prepared      storing that and the corpus, and reading both back
    fit           training, scoring and saving
    loop          the training loop
    batches       the samples of each step, and their loss
    optimizers    the optimizers and the schedules, by name
    processes     DDP and FSDP2
    checkpoints   saving and restoring the loop
    metrics       the scores on held-out text, and the curves
    trackers      TensorBoard and W&B
    plots         the curves of one run, or of several
"""
