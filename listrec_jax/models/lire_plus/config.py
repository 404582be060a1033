"""The hyperparameters of Lire+."""

import dataclasses
from typing import Annotated

from listrec_jax._internal.schema import Setting
from listrec_jax.models.hyperparameters import Dimension, ModelConfig, StepSize


@dataclasses.dataclass(frozen=True, kw_only=True)
class LirePlusConfig(ModelConfig):
    dim: Dimension = 64
    rank: Annotated[int, Setting("Size of each item's feature vector.", minimum=1)] = 256
    text: Annotated[bool, Setting("Whether the text of items and lists contributes to the features.")] = True
    item_signal: Annotated[bool, Setting("Whether to use the signal of the user's items in a list.")] = True
    friend_signal: Annotated[bool, Setting("Whether to use the signals of the user's friends.")] = True
    calibration: Annotated[bool, Setting("Whether to calibrate lists with few followers.")] = True
    overlaps: Annotated[int, Setting("Neighbors of each list by shared items; 0 disables the signal.")] = 64
    cofollows: Annotated[int, Setting("Neighbors of each list by followers; 0 disables the signal.")] = 100
    hide: Annotated[
        float, Setting("Mean fraction of a user's lists that a step masks and predicts.", maximum=1)
    ] = 0.3
    hide_histories: Annotated[
        float, Setting("Fraction of users who are encoded from their items alone.", maximum=1)
    ] = 0.1
    hide_users: Annotated[
        float,
        Setting("Fraction of users who are encoded from their friends and attributes alone.", maximum=1),
    ] = 0.15
    hide_lists: Annotated[
        float, Setting("Fraction of candidates that are scored as if they had no follower.", maximum=1)
    ] = 0.25
    dropout: Annotated[float, Setting("Dropout rate of the user vector.", maximum=0.99)] = 0.5
    dropout_followers: Annotated[
        int, Setting("With more followers per list, dropout falls by the square root; 0 keeps it constant.")
    ] = 32
    step_size: StepSize = 0.01
    decay: Annotated[float, Setting("AdamW weight decay of the list embeddings.")] = 1.5
    batch_size: Annotated[int, Setting("Users in one step; 0 derives it from the number of users.")] = 0
    steps: Annotated[
        int, Setting("Minimum steps in one round, which consists of complete epochs.", minimum=1)
    ] = 32
    candidates: Annotated[
        int, Setting("Lists in one softmax; they are sampled if there are more.", minimum=2)
    ] = 1024
