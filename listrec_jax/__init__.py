"""Recommends user-made lists: book lists, playlists, collections, tags."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from listrec_jax._internal.buckets import BucketPath as BucketPath
    from listrec_jax.config import load_config as load_config
    from listrec_jax.config.blends import blend as blend
    from listrec_jax.data.dataset import Catalog as Catalog
    from listrec_jax.data.dataset import Dataset as Dataset
    from listrec_jax.data.dataset import Pairs as Pairs
    from listrec_jax.data.dataset import TableRows as TableRows
    from listrec_jax.data.dataset import Vocabulary as Vocabulary
    from listrec_jax.data.export_times import ExportTimes as ExportTimes
    from listrec_jax.data.features import AttributeEncoder as AttributeEncoder
    from listrec_jax.data.features import ColumnFeatures as ColumnFeatures
    from listrec_jax.data.id_matching import CatalogMapping as CatalogMapping
    from listrec_jax.data.id_matching import IndexMapping as IndexMapping
    from listrec_jax.data.interactions import Feedback as Feedback
    from listrec_jax.data.interactions import Histories as Histories
    from listrec_jax.data.profiles import Profiles as Profiles
    from listrec_jax.data.readers.layouts import from_frames as from_frames
    from listrec_jax.data.readers.layouts import read as read
    from listrec_jax.data.readers.tfds import download as download
    from listrec_jax.data.sequences import Sequences as Sequences
    from listrec_jax.data.synthetic import SyntheticData as SyntheticData
    from listrec_jax.data.synthetic import generate as generate
    from listrec_jax.data.tasks import Task as Task
    from listrec_jax.data.text import Corpus as Corpus
    from listrec_jax.errors import ListrecError as ListrecError
    from listrec_jax.evaluation.metric_registry import register_metric as register_metric
    from listrec_jax.experiments.compare import compare as compare
    from listrec_jax.experiments.custom_models import register_listwise as register_listwise
    from listrec_jax.experiments.custom_models import register_pairwise as register_pairwise
    from listrec_jax.experiments.evaluate import Evaluation as Evaluation
    from listrec_jax.experiments.evaluate import evaluate as evaluate
    from listrec_jax.experiments.external import export as export
    from listrec_jax.experiments.inspection import inspect as inspect
    from listrec_jax.experiments.publish import Publication as Publication
    from listrec_jax.experiments.publish import move_log as move_log
    from listrec_jax.experiments.publish import publish as publish
    from listrec_jax.experiments.sweep import Sweep as Sweep
    from listrec_jax.experiments.sweep import sweep as sweep
    from listrec_jax.experiments.train import train as train
    from listrec_jax.models.base import Model as Model
    from listrec_jax.models.explanations import Contribution as Contribution
    from listrec_jax.models.explanations import HistoryTerms as HistoryTerms
    from listrec_jax.models.explanations import TermReason as TermReason
    from listrec_jax.models.hyperparameters import SearchSpace as SearchSpace
    from listrec_jax.models.lire_plus.model import LirePlus as LirePlus
    from listrec_jax.models.registry import register as register
    from listrec_jax.models.warm_start import PreviousState as PreviousState
    from listrec_jax.reporting.comparison import Comparison as Comparison
    from listrec_jax.reporting.tables import CaptionedTable as CaptionedTable
    from listrec_jax.reporting.verdict import Verdict as Verdict
    from listrec_jax.retrieval.masks import Mask as Mask
    from listrec_jax.retrieval.scores import Ranking as Ranking
    from listrec_jax.retrieval.scores import Scores as Scores
    from listrec_jax.serving.embeddings import Embeddings as Embeddings
    from listrec_jax.serving.embeddings import embeddings as embeddings
    from listrec_jax.serving.http.server import serve as serve
    from listrec_jax.serving.recommender import Recommender as Recommender
    from listrec_jax.serving.recommender import load as load
    from listrec_jax.serving.recommender import predict as predict
    from listrec_jax.serving.request import ListsForItemRequest as ListsForItemRequest
    from listrec_jax.serving.request import Request as Request
    from listrec_jax.serving.request import ResultFilter as ResultFilter
    from listrec_jax.serving.request import SearchRequest as SearchRequest
    from listrec_jax.serving.request import SimilarItemsRequest as SimilarItemsRequest
    from listrec_jax.serving.request import SimilarListsRequest as SimilarListsRequest
    from listrec_jax.serving.results import ResultTable as ResultTable
    from listrec_jax.serving.results import TextColumn as TextColumn

# Each name is imported from its module on first use, so that `--help` does not import JAX.
_EXPORT_MODULES = {
    "register_pairwise": "experiments.custom_models",
    "register_listwise": "experiments.custom_models",
    "load_config": "config",
    "blend": "config.blends",
    "Dataset": "data.dataset",
    "from_frames": "data.readers.layouts",
    "read": "data.readers.layouts",
    "generate": "data.synthetic",
    "download": "data.readers.tfds",
    "ListrecError": "errors",
    "Scores": "retrieval.scores",
    "compare": "experiments.compare",
    "export": "experiments.external",
    "inspect": "experiments.inspection",
    "train": "experiments.train",
    "evaluate": "experiments.evaluate",
    "publish": "experiments.publish",
    "move_log": "experiments.publish",
    "embeddings": "serving.embeddings",
    "sweep": "experiments.sweep",
    "register": "models.registry",
    "Model": "models.base",
    "SearchSpace": "models.hyperparameters",
    "register_metric": "evaluation.metric_registry",
    "Recommender": "serving.recommender",
    "load": "serving.recommender",
    "predict": "serving.recommender",
    "serve": "serving.http.server",
    "Feedback": "data.interactions",
    "Histories": "data.interactions",
    "Mask": "retrieval.masks",
    "Ranking": "retrieval.scores",
    "Contribution": "models.explanations",
    "HistoryTerms": "models.explanations",
    "TermReason": "models.explanations",
    "Task": "data.tasks",
    "Catalog": "data.dataset",
    "Vocabulary": "data.dataset",
    "Pairs": "data.dataset",
    "TableRows": "data.dataset",
    "Corpus": "data.text",
    "ExportTimes": "data.export_times",
    "SyntheticData": "data.synthetic",
    "Comparison": "reporting.comparison",
    "Sweep": "experiments.sweep",
    "Evaluation": "experiments.evaluate",
    "Publication": "experiments.publish",
    "Embeddings": "serving.embeddings",
    "CaptionedTable": "reporting.tables",
    "Verdict": "reporting.verdict",
    "Profiles": "data.profiles",
    "AttributeEncoder": "data.features",
    "ColumnFeatures": "data.features",
    "BucketPath": "_internal.buckets",
    "Sequences": "data.sequences",
    "LirePlus": "models.lire_plus.model",
    "Request": "serving.request",
    "SimilarListsRequest": "serving.request",
    "ListsForItemRequest": "serving.request",
    "SimilarItemsRequest": "serving.request",
    "SearchRequest": "serving.request",
    "ResultFilter": "serving.request",
    "ResultTable": "serving.results",
    "TextColumn": "serving.results",
    "PreviousState": "models.warm_start",
    "CatalogMapping": "data.id_matching",
    "IndexMapping": "data.id_matching",
}
_FUNCTIONAL_MODULES = ("coverage", "losses", "nn", "training")
__all__ = list(_EXPORT_MODULES)


def __getattr__(name: str) -> Any:
    if name in _FUNCTIONAL_MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_EXPORT_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
