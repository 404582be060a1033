"""Removes erased users from a finished run. Their indices stay, with a placeholder id and empty rows."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from listrec_jax._internal import csr
from listrec_jax.data.dataset import NO_OWNER, Catalog, Vocabulary, replace_texts
from listrec_jax.data.features import take_attribute_rows
from listrec_jax.data.splits import describe_catalog
from listrec_jax.models import blend, operations, registry
from listrec_jax.storage import atomic, files
from listrec_jax.storage.artifact import ModelArtifact
from listrec_jax.storage.finished_run import FinishedRun, Holdout, RatingHoldout, save_record
from listrec_jax.storage.lineage import Lineage, combine_hashes, hash_ids, hash_indices
from listrec_jax.storage.log.entries import ModelVersion
from listrec_jax.storage.log.erasures import Erasures
from listrec_jax.storage.run_directory import FORMAT_VERSION, PER_USER_FILENAME, RunDirectory

_PLACEHOLDER_PREFIX = "\0erased "


def find_erased_users(artifact: ModelArtifact, erasures: Erasures) -> list[int]:
    """Returns the indices of the erased users that `artifact` still names."""
    if (people := artifact.catalog.people) is None:
        return []
    export_time = ModelVersion(0, artifact.export).user_export_time
    return list(erasures.find_erased_users(people, export_time))


def hide_users(catalog: Catalog, users: Sequence[int]) -> Catalog:
    """Returns `catalog` without the ids and profiles of `users`, which makes their rows unreachable."""
    people = catalog.people
    assert people is not None
    ids = replace_texts(people.ids, {user: f"{_PLACEHOLDER_PREFIX}{user}" for user in users})
    is_erased = np.isin(np.arange(len(ids)), users)
    aliases = {alias: index for alias, index in people.aliases.items() if not is_erased[index]}
    people = Vocabulary(ids, people.titles, aliases)
    catalog = dataclasses.replace(catalog, profiles=catalog.profiles.remove_people(is_erased))
    if (owners := catalog.query_owners) is not None:
        owners = np.where(np.isin(owners, users), NO_OWNER, owners)
        return dataclasses.replace(catalog, query_owner_ids=people, query_owners=owners)
    return dataclasses.replace(
        catalog,
        users=people,
        owners=np.where(np.isin(catalog.owners, users), NO_OWNER, catalog.owners),
        is_private_user=is_erased if catalog.is_private_user is None else is_erased | catalog.is_private_user,
    )


def scrub_run(run: FinishedRun, erasures: Erasures) -> FinishedRun:
    """Returns `run` without the ids, rows and vectors of erased users, or itself if it has none."""
    artifact, data, catalog = run.artifact, run.artifact.data, run.artifact.catalog
    if not (users := find_erased_users(artifact, erasures)):
        return run
    hidden_catalog = hide_users(catalog, users)
    data = dataclasses.replace(data, **describe_catalog(hidden_catalog))
    if catalog.query_owners is not None:  # The rows are those of lists, which stay.
        return dataclasses.replace(
            run, artifact=dataclasses.replace(artifact, data=data, catalog=hidden_catalog)
        )
    is_kept = ~np.isin(np.arange(data.user_count), users)
    if data.follow_context and data.follow_values is not None:
        context = take_attribute_rows(data.follow_context, csr.repeat_per_entry(data.follow_values, is_kept))
        data = dataclasses.replace(data, follow_context=context)
    members = {
        label: member._replace(
            state=operations.erase_users(
                registry.build_model(member.settings, artifact.data), member.state, ~is_kept
            )
        )
        for label, member in blend.split_members(artifact.settings, artifact.state).items()
    }
    states = {label: member.state for label, member in members.items()}
    scrubbed = dataclasses.replace(
        _clear_rows(
            artifact, is_kept, [name for name in vars(artifact) if name.startswith(("unseen", "disliked"))]
        ),
        state=states if artifact.settings["name"] == blend.Blend.name else states[artifact.settings["name"]],
        data=_clear_rows(data, is_kept, ["consumed", "follows", "follow_values", "item_order", "list_order"]),
        catalog=hidden_catalog,
    )
    lineage, holdout = run.record.lineage, run.record.holdout
    record = dataclasses.replace(
        run.record,
        lineage=Lineage(
            _remove_hashes(lineage.past_follows, catalog.users, users, catalog.lists),
            _remove_hashes(lineage.past_consumed, catalog.users, users, catalog.items),
        ),
        holdout=holdout and _scrub_holdout(holdout, is_kept),
    )
    return FinishedRun(run.directory, scrubbed, record)


def _clear_rows[Container](container: Container, is_kept: np.ndarray, names: Sequence[str]) -> Container:
    matrices = {name: matrix for name in names if isinstance(matrix := getattr(container, name), csr_array)}
    cleared = {
        name: csr.filter_entries(matrix, csr.repeat_per_entry(matrix, is_kept))
        for name, matrix in matrices.items()
    }
    return dataclasses.replace(container, **cleared)  # type: ignore[type-var]


def _remove_hashes(
    hashes: np.ndarray, users: Vocabulary, indices: Sequence[int], targets: Vocabulary
) -> np.ndarray:
    if len(hashes):
        target_hashes = hash_ids(targets.ids.to_pylist())
        for user_hash in hash_indices(users, np.array(indices)):
            hashes = hashes[~np.isin(hashes, combine_hashes(user_hash[None], target_hashes))]
    return hashes


def _scrub_holdout(holdout: Holdout, is_kept: np.ndarray) -> Holdout:
    rows = np.flatnonzero(is_kept[holdout.users])
    if isinstance(holdout, RatingHoldout):
        names = [name for name, column in vars(holdout).items() if isinstance(column, np.ndarray)]
        holdout = dataclasses.replace(
            holdout, context=holdout.context and take_attribute_rows(holdout.context, rows)
        )
    else:
        names = ["users", "history_items", "history_lists", "model_ranking", "popularity_ranking"]
        holdout = _clear_rows(holdout, is_kept, ["held_out"])
    return dataclasses.replace(holdout, **{name: getattr(holdout, name)[rows] for name in names})


def overwrite_run(directory: RunDirectory, run: FinishedRun) -> None:
    """Replaces the files of a copy of `run` that nobody reads yet by what `scrub_run` returned."""
    atomic.remove_path(directory.checkpoint_directory)
    directory.save_artifact(run.artifact)
    save_record(directory, run.record)
    directory.write_header(dataclasses.replace(directory.read_header(), format=FORMAT_VERSION))
    if (path := directory.path / PER_USER_FILENAME).exists() and run.artifact.catalog.task.query == "user":
        per_user = pd.read_parquet(path)
        files.write_table(path, per_user[per_user["user_id"].isin(run.artifact.catalog.users.index)])
