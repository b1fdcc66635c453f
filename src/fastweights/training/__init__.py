"""From text to a trained model. The public way in is `fastweights train`, and nothing here is exported.

Start reading at `run.py`.

    run           decides whether a run is new, resumed or finished, and calls the stages
    settings      the options, and their checks
    folder        the run's folder: its lock, `run.json` and `metrics.json`
    stages        preparing the corpus and the config; then training, scoring and saving
    batches       the samples of each step, and their loss
    loop          the training loop
    optimizers    the optimizers, by name
    processes     DDP and FSDP2
    checkpoints   saving and restoring the loop
    metrics       the scores on held-out text, and the loss plot
"""
