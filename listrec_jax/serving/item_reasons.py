"""The reasons of the tasks whose targets are items. The history's items have the role of lists there."""

import numpy as np

from listrec_jax._internal import csr
from listrec_jax.serving import reason_text
from listrec_jax.serving.reason_text import Reason
from listrec_jax.serving.reason_writer import ReasonWriter


class ItemReasonWriter(ReasonWriter):
    def describe_items(self, causes: np.ndarray, list_index: int) -> Reason:
        """Describes features: items as such, or the lists that contain them."""
        catalog = self._snapshot.catalog
        is_item = causes < len(catalog.lists)
        if is_item[0] and list_index in causes:
            # The features of a history are items only if they come from the owner's other lists.
            is_in_history = list_index in self._history.items.indices
            return reason_text.IN_OWNERS_LIST if is_in_history else reason_text.NO_CAUSE
        if is_item[0]:
            return reason_text.describe_related_item(catalog.lists, causes[is_item].tolist())
        has_result = np.isin(causes, csr.get_row(self._data.item_positions, list_index)[0])
        named_lists = causes[~is_item & (has_result == has_result[0])].tolist()
        return reason_text.describe_source_lists(catalog.items, named_lists, has_result=bool(has_result[0]))

    def describe_lists(self, causes: np.ndarray, list_index: int) -> Reason | None:
        catalog, named_items = self._snapshot.catalog, causes[causes != list_index].tolist()
        if not named_items:
            return None
        if self.compare_followers(list_index, named_items[0]):
            return reason_text.describe_cooccurrence(catalog.lists, named_items, catalog.task.query)
        return reason_text.describe_related_item(catalog.lists, named_items)
