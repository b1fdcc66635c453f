"""The runs of earlier releases. This is their one migration. `run.json` has had these versions:

2   adds checksums, of the stored files and of the plan itself, and `dtype`
3   adds `trackers` and extensions
4   converts HTML, PDF and Word files, unless the run is `plain`
5   adds `code`, and gives two optimizers new defaults, so that the old ones' names end in -paper
"""

import shutil
from typing import TYPE_CHECKING, Any

import numpy as np
from safetensors import safe_open

from fastweights.common.errors import InputError
from fastweights.common.integrity import Damaged, check_model_files
from fastweights.common.terminal import warn
from fastweights.lab.training.folder import RESTORE, Plan, checksum_of
from fastweights.lab.training.settings import BYTES, PAPERS_OPTIMIZERS

if TYPE_CHECKING:
    from fastweights.lab.samples.corpus import TokenFile
    from fastweights.lab.training.prepared import Prepared

_PIECE_TOKENS, _SECTOR_TOKENS = 1 << 20, 256
_NORMALIZING_PROBE = "A  b .\n\n\te\u0301 \u9be8\uff01"  # A tokenizer that normalizes text would change this.


def upgraded_plan(version: int, stored: dict[str, Any]) -> dict[str, Any]:
    """The content of an earlier `run.json` as today's. Its checksum is right if it was right before."""
    content = {name: value for name, value in stored.items() if name != "checksum"}
    is_whole = version == 1 or stored.get("checksum") == checksum_of(content)
    settings = {"plain": version < 4, **content["settings"]}
    if papers := PAPERS_OPTIMIZERS.get(settings.get("optimizer", "")):
        settings["optimizer"] = papers
    content = {"dtype": "auto", "checksums": None, "trackers": [], "code": None, **content}
    content["settings"] = settings
    return content | {"checksum": checksum_of(content) if is_whole else None}


def upgraded_options(plan: Plan, options: dict[str, Any]) -> dict[str, Any]:
    """The command that began a run still resumes it, although it calls the optimizer by its old name."""
    if plan.code is None and PAPERS_OPTIMIZERS.get(options.get("optimizer", "")) == plan.settings.optimizer:
        return options | {"optimizer": plan.settings.optimizer}
    return options


def check_without_checksums(run: "Prepared") -> None:
    """The files of version 1 must parse and agree with each other, and its tokens with `run.json`.

    Its newest checkpoint then gets its checksums.
    """
    from fastweights.lab.training.checkpoints import reading, write_checksums
    from fastweights.lab.training.origin import stored_config

    work, tokenizer = run.folder.work, run.tokenizer
    check_model_files(work, RESTORE, needed=["config.json", "tokenizer_config.json"])
    try:
        config = stored_config(work)
    except Exception:
        raise Damaged(work / "config.json", RESTORE) from None
    if (len(tokenizer), tokenizer.eos_token_id) != (config.vocab_size, config.eos_token_id):
        raise InputError(f"in {work}, tokenizer.json, tokenizer_config.json and config.json clash; {RESTORE}")
    for tokens, size in ((run.train, run.plan.train_bytes), (run.held_out, run.plan.held_out_bytes)):
        stored = tokens.path.stat().st_size if tokens.path.is_file() else 0
        if not stored or stored % tokens.dtype.itemsize or not _spells(run, tokens, size):
            raise Damaged(tokens.path, RESTORE)
    for step in reversed(run.checkpoints.steps()):
        if ((path := run.checkpoints.path(step)) / "checksums.json").exists():
            return
        if (path / "optimizer.safetensors").exists():
            run.checkpoints.progress(step)
            for file in (path / "model.safetensors", path / "optimizer.safetensors"):
                with reading(file), safe_open(file, "pt"):
                    pass
            return write_checksums(path)
        shutil.rmtree(path)  # That file was written last, and a kill came before.


def _spells(run: "Prepared", tokens: "TokenFile", size: int) -> bool:
    """Whether `tokens` decode to `size` bytes. If the tokenizer normalizes text, a shortfall only warns."""

    def decode(ids: list[int]) -> str:
        return str(run.tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    found, are_bytes = 0, run.settings.tokenizer == BYTES
    for start in range(0, len(tokens), _PIECE_TOKENS):
        ids = tokens.read(start, _PIECE_TOKENS).numpy()
        # After a power cut, what had not reached the disk reads as whole sectors of zeros.
        sectors = np.maximum.reduceat(ids, np.arange(0, max(1, len(ids) - _SECTOR_TOKENS), _SECTOR_TOKENS))
        if sectors.max() >= len(run.tokenizer) or (are_bytes and not sectors.all()):
            return False
        text = ids[ids != tokens.separator]
        found += len(text) if are_bytes else 1 + len(decode(text.tolist()).encode())  # It may drop a space.
    if are_bytes:
        return found == size
    if decode(run.tokenizer.encode(_NORMALIZING_PROBE, add_special_tokens=False)) == _NORMALIZING_PROBE:
        return found >= 0.999 * size
    if found < 0.9 * size:
        warn(f"{tokens.path} spells only {found / size:.0%} of its text; if it was cut, scores will be wrong")
    return True
