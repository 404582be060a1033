"""Public data sets, prepared and cached by tensorflow-datasets."""

import contextlib
import dataclasses
import functools
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from listrec_jax._internal.paths import to_local_path
from listrec_jax.data.dataset import Dataset
from listrec_jax.data.readers import fetching, layouts, records, sources
from listrec_jax.errors import ListrecError, make_unknown_name_error

if TYPE_CHECKING:
    import tensorflow_datasets

_CACHE_VERSION = "2.0.0"  # Increase it when a reader or a source changes, to invalidate cached data sets.


def download(name: str, cache: str | os.PathLike[str] | None = None) -> Dataset:
    """Returns a public data set. It is fetched and verified on first use, and then read from `cache`.

    Args:
        name: One of youshu, netease, ifashion, goodreads, spotify and zhihu, or `stack_exchange/SITE`, as in
            `stack_exchange/askubuntu`.
        cache: A directory. The default is that of TFDS.
    """
    if site := re.fullmatch(r"stack_exchange/([a-z0-9][a-z0-9.-]*)", name):
        source = sources.make_stack_exchange_source(site[1])
    elif name in sources.SOURCES:
        source = sources.SOURCES[name]
    else:
        raise make_unknown_name_error("data set", name, [*sources.SOURCES, "stack_exchange/askubuntu"])
    try:
        import tensorflow_datasets as tfds
    except ImportError as error:
        raise ListrecError(
            f"downloading {name!r} needs tensorflow-datasets, which is installed with listrec-jax on Python "
            f"3.14 but not on 3.15; use Python 3.14, or fetch {', '.join(source.files)} from {source.url} "
            "and pass them as data.path"
        ) from error

    builder = _define_builder_class()(
        source,
        config=tfds.core.BuilderConfig(name=name.replace("/", "_")),
        data_dir=to_local_path(cache, "data.cache") if cache else None,
        file_format="array_record",
    )
    with contextlib.redirect_stdout(sys.stderr):  # TFDS prints its progress.
        builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    records_by_kind = {}
    for kind in records.RECORD_KINDS:
        data_source = builder.as_data_source(split=kind)
        shuffled_records = data_source.__getitems__(range(len(data_source)))
        records_by_kind[kind] = sorted(shuffled_records, key=lambda record: record["index"])
    dataset = records.restore_dataset(records_by_kind, builder.info.metadata["notes"])
    return dataclasses.replace(dataset, is_research_layout=builder.info.metadata["is_research_layout"])


def _fetch_dataset(source: sources.Source, download_directory: Path, name: str) -> Dataset:
    """Reads the files from a temporary directory, so that a failed download is never cached."""
    with tempfile.TemporaryDirectory(dir=download_directory) as directory:
        fetching.fetch_files(source, Path(directory), download_directory / "manual" / name)
        archives = list(Path(directory).glob("*.7z"))
        return layouts.read(archives[0] if archives else directory)


@functools.cache
def _define_builder_class() -> "type[tensorflow_datasets.core.DatasetBuilder]":
    """Defines the class on first use, because its base class cannot be imported on Python 3.15."""
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core.utils import gcs_utils

    gcs_utils._is_gcs_disabled = True  # Otherwise, creating a builder looks it up in Google's bucket.

    class ListrecData(tfds.core.GeneratorBasedBuilder):
        """One split for each kind of record."""

        VERSION = tfds.core.Version(_CACHE_VERSION)

        def __init__(self, source: sources.Source, **options: object) -> None:
            self.source = source
            super().__init__(**options)

        def _info(self) -> tfds.core.DatasetInfo:
            features = {"index": np.int64} | dict.fromkeys(records.BYTES_FIELDS, tfds.features.Text())
            return tfds.core.DatasetInfo(
                builder=self,
                description="Users, the lists that they follow, and the items in those lists.",
                features=tfds.features.FeaturesDict(features),
                homepage=self.source.url,
                citation=self.source.citation,
                metadata=tfds.core.MetadataDict(),
            )

        def _split_generators(
            self, dl_manager: tfds.download.DownloadManager
        ) -> dict[str, Iterator[tuple[int, records.Record]]]:
            dataset = _fetch_dataset(self.source, Path(dl_manager.download_dir), self.builder_config.name)
            self.info.metadata.update(notes=dataset.notes, is_research_layout=dataset.is_research_layout)
            return {kind: self._generate_examples(dataset, kind) for kind in records.RECORD_KINDS}

        def _generate_examples(self, dataset: Dataset, kind: str) -> Iterator[tuple[int, records.Record]]:
            return records.generate_records(dataset, kind)

    return ListrecData
