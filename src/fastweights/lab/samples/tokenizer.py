"""The tokenizers that a model can be trained with. In each, `eos_token` separates documents."""

from collections.abc import Iterable

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from fastweights.common.errors import InputError, first_line
from fastweights.pretrained.loading import pretrained_tokenizer

_SEPARATOR = "<|endoftext|>"


def byte_tokenizer() -> PreTrainedTokenizerBase:
    """Ids 0 to 255 are the bytes of UTF-8, and 256 separates documents."""
    backend = Tokenizer(models.BPE({symbol: byte for byte, symbol in bytes_to_unicode().items()}, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return _byte_level(backend)


def train_tokenizer(texts: Iterable[str], size: int) -> PreTrainedTokenizerBase:
    """A byte-level BPE of at most `size` tokens, learned from `texts`. It can spell any other text too."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        min_frequency=2,
        special_tokens=[_SEPARATOR],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(texts, trainer)
    return _byte_level(backend)


def _byte_level(backend: Tokenizer) -> PreTrainedTokenizerBase:
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token=_SEPARATOR,
        eos_token=_SEPARATOR,
        pad_token=_SEPARATOR,
        padding_side="left",
        split_special_tokens=True,
    )


def load_tokenizer(name: str) -> PreTrainedTokenizerBase:
    """`bytes`, or that of a Hugging Face name or a folder. It is given an `eos_token` if it has none."""
    if name == "bytes":
        return byte_tokenizer()
    try:
        tokenizer = pretrained_tokenizer(name)
    except Exception as error:  # tokenizers has no error class of its own.
        raise InputError(
            f"cannot load the tokenizer {name} ({first_line(error)}); "
            "give --tokenizer a Hugging Face name, a tokenizer's folder, bytes, or bpe:SIZE"
        ) from None
    # Given a model's config alone, transformers makes a tokenizer of special tokens and nothing else.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"the tokenizer {name} has no vocabulary; give a folder with the tokenizer's files")
    if tokenizer.eos_token is None:
        tokenizer.add_special_tokens({"eos_token": _SEPARATOR})
    return tokenizer
