"""Whether what a run stored before its first step is still whole. Checkpoints look after themselves."""

from pathlib import Path

import numpy as np
from transformers import AutoConfig, AutoTokenizer, PreTrainedTokenizerBase

from fastweights.common.errors import InputError
from fastweights.common.integrity import Damaged, check_model_files, first_changed
from fastweights.common.terminal import warn
from fastweights.data.corpus import TokenFile
from fastweights.pretrained.loading import encode
from fastweights.training.folder import RESTORE, RunFolder
from fastweights.training.settings import BYTES

_PIECE_TOKENS = 1 << 20
_SECTOR_TOKENS = 256
_PROBE = "A  b .\n\n\te\u0301 \u9be8\uff01"  # what a tokenizer that tidies its text would change
_LEAST_SHARE_IF_TIDIED = 0.9


def check_prepared(folder: RunFolder) -> None:
    plan = folder.read_plan()
    if plan.checksums is not None:
        if changed := first_changed(folder.work, plan.checksums):
            raise Damaged(changed, RESTORE)
        return
    # Version 1 has no checksums, so its files are held against each other.
    tokenizer = _checked_tokenizer(folder.work)
    sizes = plan.train_bytes, plan.held_out_bytes
    for tokens, size in zip(TokenFile.pair(folder.work, tokenizer), sizes, strict=True):
        if not tokens.path.is_file() or not len(tokens) or tokens.path.stat().st_size % tokens.dtype.itemsize:
            raise Damaged(tokens.path, RESTORE)
        if plan.settings.tokenizer == BYTES:
            _check_bytes(tokens, size)
        else:
            _check_spelling(tokens, size, tokenizer)


def _checked_tokenizer(work: Path) -> PreTrainedTokenizerBase:
    check_model_files(work, RESTORE, needed=["config.json", "tokenizer_config.json"])
    try:
        config = AutoConfig.from_pretrained(work, trust_remote_code=False)
    except Exception:
        raise Damaged(work / "config.json", RESTORE) from None
    try:
        tokenizer = AutoTokenizer.from_pretrained(work, trust_remote_code=False)
    except Exception:  # tokenizers has no error class of its own.
        raise Damaged(work / "tokenizer.json", RESTORE) from None
    if (len(tokenizer), tokenizer.eos_token_id) != (config.vocab_size, config.eos_token_id):
        raise InputError(
            f"{work / 'tokenizer.json'}, tokenizer_config.json and config.json do not fit together; {RESTORE}"
        )
    return tokenizer


def _check_bytes(tokens: TokenFile, size: int) -> None:
    found = 0
    for start in range(0, len(tokens), _PIECE_TOKENS):
        ids = tokens.read(start, _PIECE_TOKENS).numpy()
        # What a power cut kept from the disk reads as sectors of zeros.
        sectors = np.maximum.reduceat(ids, np.arange(0, max(1, len(ids) - _SECTOR_TOKENS), _SECTOR_TOKENS))
        if sectors.max() > tokens.separator or not sectors.all():
            raise Damaged(tokens.path, RESTORE)
        found += int(np.count_nonzero(ids != tokens.separator))
    if found != size:
        raise Damaged(tokens.path, RESTORE)


def _check_spelling(tokens: TokenFile, size: int, tokenizer: PreTrainedTokenizerBase) -> None:
    """The tokens must spell `size` bytes, if the tokenizer gives back the text that it was given."""

    def decode(ids: list[int]) -> str:
        return str(tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    found = 0
    for start in range(0, len(tokens), _PIECE_TOKENS):
        ids = tokens.read(start, _PIECE_TOKENS).numpy()
        if ids.max() >= len(tokenizer):
            raise Damaged(tokens.path, RESTORE)
        # A decoder may drop a space at the start.
        found += 1 + len(decode(ids[ids != tokens.separator].tolist()).encode())
    if found < 0.999 * size and decode(encode(tokenizer, _PROBE)) == _PROBE:
        raise Damaged(tokens.path, RESTORE)
    if found < _LEAST_SHARE_IF_TIDIED * size:
        warn(
            f"{tokens.path} spells {found / size:.0%} of its text; unless the tokenizer drops that much, "
            "the file was cut, and bits per byte will be wrong"
        )
