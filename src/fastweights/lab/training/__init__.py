"""From text to a trained model. The public way in is `fastweights train`, and nothing here is exported.

Start reading at `run.py`.

    run           decides whether a run is new, resumed or finished, and calls the stages
    settings      the options, and their checks
    code          the user's own tasks, memory, rule or mixers
    folder        the run's folder: its lock, `run.json` and `metrics.json`
    stages        preparing the corpus and the config; then training, scoring and saving
    origin        the trained model that `--init-from` starts from
    adapters      the memory of a run that has a pretrained base
    batches       the samples of each step, and their loss
    loop          the training loop
    optimizers    the optimizers and the schedules, by name
    processes     DDP and FSDP2
    checkpoints   saving and restoring the loop
    metrics       the scores on held-out text, and the curves
    validation    scores during the run
    trackers      TensorBoard and W&B
    plots         the curves of one run, or of several
"""
