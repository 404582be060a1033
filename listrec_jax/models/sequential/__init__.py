"""Makes the models `lire_seq` and `sasrec` from their modules, as `register_listwise` does."""

from typing import Annotated

from listrec_jax._internal.schema import Setting
from listrec_jax.losses import compute_softmax_loss
from listrec_jax.models.hyperparameters import SearchSpace
from listrec_jax.models.listwise.model import ListwiseParts, make_listwise_model
from listrec_jax.models.sequential import modules

SEARCH_SPACE = SearchSpace(
    grid={"dim": (64, 128)}, ranges={"step_size": (0.002, 0.01), "dropout": (0.1, 0.6), "decay": (0.02, 0.5)}
)
SETTING_TYPES = {
    "heads": Annotated[int, Setting("Attention heads; a divisor of `model.dim`.", minimum=1)],
    "layers": Annotated[int, Setting("Attention layers.", minimum=1, maximum=64)],
    "dropout": Annotated[float, Setting("Dropout rate of the inputs and of each sublayer.", maximum=0.99)],
    "time_gaps": Annotated[bool, Setting("Whether the time since the previous entry is an input.")],
    "decay": Annotated[float, Setting("AdamW weight decay of the list embeddings.")],
}
SEQUENCE_MODELS = [
    make_listwise_model(
        name,
        ListwiseParts(module_class, modules.make_optimizer, compute_softmax_loss),
        SEARCH_SPACE,
        SETTING_TYPES,
    )
    for name, module_class in (("lire_seq", modules.LireSeq), ("sasrec", modules.SasRec))
]
