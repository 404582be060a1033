"""The reasons of the tasks whose targets are items. The history's items have the role of lists there."""

import numpy as np

from listrec_jax._internal import csr
from listrec_jax.serving import reason_text
from listrec_jax.serving.reason_text import Reason
from listrec_jax.serving.reason_writer import ReasonWriter


class ItemReasonWriter(ReasonWriter):
    def describe_items(self, causes: np.ndarray, list_index: int) -> Reason | None:
        """Describes features: items as such, or the lists that contain them."""
        catalog = self._snapshot.catalog
        is_item = causes < len(catalog.lists)
        if causes[0] == list_index:
            # The features of a history are items only if they come from the owner's other lists.
            return reason_text.IN_OWNERS_LIST if list_index in self._history.items.indices else None
        if is_item[0]:
            is_related = self._evidence.compare_followers(causes[0], list_index)
            is_related = is_related or self._evidence.relates_targets(causes[0], list_index)
            return (
                reason_text.describe_related_item(catalog.lists, causes[:1].tolist()) if is_related else None
            )
        has_result = np.isin(causes, csr.get_row(self._data.item_positions, list_index)[0])
        if has_result[0]:
            return reason_text.describe_source_lists(
                catalog.items, causes[~is_item & has_result].tolist(), has_result=True
            )
        if self._evidence.shares_users(causes[0], list_index):
            return reason_text.describe_source_lists(catalog.items, causes[:1].tolist(), has_result=False)
        return None

    def describe_lists(self, causes: np.ndarray, list_index: int) -> Reason | None:
        catalog, named_items = self._snapshot.catalog, causes[causes != list_index].tolist()
        if not named_items:
            return None
        if self._evidence.compare_followers(list_index, named_items[0]):
            return reason_text.describe_cooccurrence(catalog.lists, named_items, catalog.task.query)
        is_related = self._evidence.relates_targets(list_index, named_items[0])
        return reason_text.describe_related_item(catalog.lists, named_items[:1]) if is_related else None
