"""The options of `convert` and of its command."""

from dataclasses import dataclass
from typing import Annotated

from fastweights.common.checks import Count, Size, Within, check_fields
from fastweights.common.options import Seed, TrainingDtypeName, option


@dataclass(frozen=True, kw_only=True)
class ConversionSettings:
    window: Annotated[int, Within(2)] = option(256, "The tokens that attention still sees.")
    length: Size | None = option(None, "The most tokens in a sample.", shown="4096, or the model's limit")
    tokens: Size = option(131_072, "How much of the texts to use.")
    steps: Size = option(100, "For each block, of one sample each.")
    joint_steps: Count = option(32, "For a last stage, on the base's predictions.")
    rule: str = option("delta", "delta, minibatch, or a memory of the family, such as lact.", metavar="NAME")
    keep_pairs: bool = option(
        True, "Let the heads that copy keep some keys and values.", flag="--keep-pairs/--neural-only"
    )
    seed: Seed = option(0, "Draws the samples and the first weights.")
    dtype: TrainingDtypeName = option("auto", "The base's type. auto is bfloat16 where that is fast.")

    def __post_init__(self) -> None:
        check_fields(self)
