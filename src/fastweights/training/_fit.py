"""The stages of a run that need torch: making the corpus and the config, then training and scoring."""

import math
import sys
from typing import Any

import torch
from transformers import AutoConfig, AutoTokenizer, PreTrainedTokenizerBase, Trainer, set_seed

from fastweights._errors import InputError
from fastweights.layers._learner import Learner, writes_disabled
from fastweights.models._config import Config
from fastweights.models._presets import CONFIGS, build, preset
from fastweights.training._checkpoints import OptimizerCheckpoints, latest_checkpoint
from fastweights.training._corpus import TokenFile, Windows, write_corpus
from fastweights.training._folder import Plan, RunFolder
from fastweights.training._held_out import count_bits
from fastweights.training._loss_plot import plot_loss
from fastweights.training._optimizers import make_optimizer
from fastweights.training._settings import Settings
from fastweights.training._split import Split
from fastweights.training._tokenizer import load_tokenizer
from fastweights.training._trainer import run_trainer, samples_needed, training_arguments


def prepare(split: Split, folder: RunFolder) -> None:
    """Stores all that training needs, so that a resumed run depends on its folder alone."""
    tokenizer = load_tokenizer(split.settings.tokenizer)
    config, length = _make_config(split.settings, tokenizer), split.settings.length
    if (longest := max(getattr(config, "continuum_periods", ()), default=0)) >= length:
        print(
            f"Warning: the level of period {longest} cannot learn its rate from samples of {length} tokens; "
            "raise --length, or lower continuum_periods with --set",
            file=sys.stderr,
        )
    config.save_pretrained(folder.work)
    tokenizer.save_pretrained(folder.work)
    folder.write_plan(Plan(split.settings, *write_corpus(split, tokenizer, folder.work)))


def fit(folder: RunFolder) -> None:
    """Trains from the latest checkpoint, if any, then scores the model and saves it."""
    try:
        _fit(folder)
    except RuntimeError as error:
        # The CPU's allocator has no error class of its own.
        if not isinstance(error, torch.OutOfMemoryError) and "DefaultCPUAllocator" not in str(error):
            raise
        raise InputError(
            "the run does not fit in memory; start anew with a lower --batch-size (--accumulate makes "
            "up for it), a lower --length or a smaller model"
        ) from None


def _fit(folder: RunFolder) -> None:
    plan = folder.read_plan()
    settings, config = plan.settings, AutoConfig.from_pretrained(folder.work, trust_remote_code=False)
    tokenizer = AutoTokenizer.from_pretrained(folder.work, trust_remote_code=False)
    train, held_out = TokenFile.pair(folder.work, tokenizer)
    set_seed(settings.seed)
    model = build(config)
    arguments = training_arguments(
        folder.work,
        settings.steps,
        per_device_train_batch_size=settings.batch_size,
        gradient_accumulation_steps=settings.accumulate,
        save_steps=settings.save_every,
        save_total_limit=2,
        save_only_model=True,
        seed=settings.seed,
    )
    checkpoint = latest_checkpoint(folder.work)
    windows = Windows(train, settings.length, samples_needed(arguments), settings.seed)
    optimizer = make_optimizer(settings.optimizer, model.to(arguments.device), settings.learning_rate)
    trainer = Trainer(
        model,
        arguments,
        train_dataset=windows,
        callbacks=[OptimizerCheckpoints(checkpoint)],
        optimizers=(optimizer, None),
    )
    losses = run_trainer(trainer, f"Training {config.variant}", checkpoint)

    def score(label: str) -> float:
        return count_bits(model.eval(), held_out, settings.length, label) / plan.held_out_bytes

    bits_per_byte_per_nat = len(train) / plan.train_bytes / math.log(2)
    metrics: dict[str, Any] = {
        "variant": config.variant,
        "parameters": model.num_parameters(),
        "training_tokens": len(windows) * settings.length,
        "held_out_bytes": plan.held_out_bytes,
        "bits_per_byte": score("Scoring"),
        "bits_per_byte_without_writes": None,
        "training_bits_per_byte": [(step, loss * bits_per_byte_per_nat) for step, loss in losses],
    }
    # Training's own check sees the loss before each step, so it misses what the last step did.
    if not math.isfinite(metrics["bits_per_byte"]):
        raise InputError(
            f"the held-out loss is {metrics['bits_per_byte']}; start anew with a lower --learning-rate"
        )
    if any(isinstance(module, Learner) and module.writes for module in model.modules()):
        with writes_disabled(model):
            metrics["bits_per_byte_without_writes"] = score("Scoring without writes")

    config.use_cache = True  # Trainer turns it off.
    model.save_pretrained(folder.path)
    tokenizer.save_pretrained(folder.path)
    plot_loss(metrics, folder.path / "loss.png")
    folder.write_metrics(metrics)


def _make_config(settings: Settings, tokenizer: PreTrainedTokenizerBase) -> Config:
    kind, separator = CONFIGS[settings.model], tokenizer.eos_token_id
    fixed = {
        "variant": settings.variant,
        "vocab_size": len(tokenizer),
        "bos_token_id": separator,
        "eos_token_id": separator,
    }
    free = [
        name
        for name in kind._settings()
        if name not in (*fixed, "use_cache", "pad_token_id", "format_version", "custom_memory")
    ]
    for name in settings.changes:
        if name not in free:
            raise InputError(f"--set cannot change {name!r}; choose from {', '.join(free)}")
    try:
        return preset(settings.preset, model=settings.model, **fixed, **settings.changes)
    except ValueError as error:
        raise InputError(f"{error}; see --model, --preset, --variant and --set") from None
