"""The sentence, type and ids of each kind of reason."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from listrec_jax.data.dataset import Vocabulary
from listrec_jax.data.tasks import Kind, Task
from listrec_jax.models.explanations import TermReason

type ItemOrigin = Literal["liked", "followed", "owned or followed", "liked by a member"]
"""Whether the user consumed an item, or has it only through lists."""


class Reason(NamedTuple):
    """The fields are columns of `Recommender.recommend`."""

    reason: str
    reason_type: str
    reason_ids: Sequence[str] = ()


class _ItemWording(NamedTuple):
    plural: str
    singular: str
    type_suffix: str


POPULAR = Reason("Popular", "popular")
NEW_LIST = Reason("New", "new")
PRIVATE_HISTORY = Reason("Based on your activity", "activity")
IN_OWNERS_LIST = Reason("In another list by the same owner", "in_owners_list")
PROFILE = Reason("Based on your profile", "profile")
NO_CAUSE = Reason("More to explore", "other")

_ITEM_WORDINGS: dict[ItemOrigin, _ItemWording] = {
    "liked": _ItemWording("you liked", "which you liked", "liked_items"),
    "followed": _ItemWording("from lists you follow", "from a list you follow", "listed_items"),
    "owned or followed": _ItemWording("from your lists", "from one of your lists", "listed_items"),
    "liked by a member": _ItemWording(
        "that one or more of you liked", "which one of you liked", "liked_items"
    ),
}
_FRIEND_SENTENCES = {
    ("user", "list"): "Followed by {:,} of your friends",
    ("user", "item"): "Liked by {:,} of your friends",
    ("list", "item"): "In lists of {:,} of your friends",
}


def describe_term(term_reason: TermReason | None) -> Reason | None:
    return None if term_reason is None else Reason(term_reason.sentence, term_reason.reason_type)


def describe_friends(count: int, task: Task) -> Reason:
    return Reason(_FRIEND_SENTENCES[task.query, task.target].format(count), "friends")


def describe_shared_items(
    items: Vocabulary, indices: Sequence[int], count: int, origin: ItemOrigin
) -> Reason:
    """Describes a list that has `count` of the user's items, among them `indices`."""
    wording, title = _ITEM_WORDINGS[origin], _quote_label(items, indices[0])
    if count == 1:
        sentence = f"Has {title}, {wording.singular}"
    else:
        sentence = f"Has {count:,} items {wording.plural}, including {title}"
    return Reason(sentence, f"has_{wording.type_suffix}", _get_ids(items, indices))


def describe_related_items(items: Vocabulary, indices: Sequence[int], origin: ItemOrigin) -> Reason:
    """Describes a list whose score the user's items `indices` raise, although it has none of them."""
    wording = _ITEM_WORDINGS[origin]
    sentence = f"Related to {_quote_label(items, indices[0])}, {wording.singular}"
    return Reason(sentence, f"related_to_{wording.type_suffix}", _get_ids(items, indices))


def describe_shared_followers(lists: Vocabulary, indices: Sequence[int]) -> Reason:
    sentence = f"Followed by people who follow {_quote_label(lists, indices[0])}"
    return Reason(sentence, "shares_followers", _get_ids(lists, indices))


def describe_overlap(lists: Vocabulary, indices: Sequence[int], count: int) -> Reason:
    """Describes a list that shares `count` items with the first of the user's lists `indices`."""
    sentence = f"Shares {count:,} item{'s' * (count > 1)} with {_quote_label(lists, indices[0])}"
    return Reason(sentence, "shares_items", _get_ids(lists, indices))


def describe_related_lists(lists: Vocabulary, indices: Sequence[int]) -> Reason:
    sentence = f"Related to {_quote_label(lists, indices[0])}"
    return Reason(sentence, "related_to_lists", _get_ids(lists, indices))


def describe_cooccurrence(items: Vocabulary, indices: Sequence[int], query: Kind) -> Reason:
    """Describes an item that several other users, or lists, have together with the first of `indices`."""
    start = "In other lists with" if query == "list" else "Liked by people who like"
    return Reason(f"{start} {_quote_label(items, indices[0])}", f"shares_{query}s", _get_ids(items, indices))


def describe_related_item(items: Vocabulary, indices: Sequence[int]) -> Reason:
    return Reason(
        f"Related to {_quote_label(items, indices[0])}", "related_to_items", _get_ids(items, indices)
    )


def describe_source_lists(lists: Vocabulary, indices: Sequence[int], *, has_result: bool) -> Reason:
    """Describes an item whose score the lists `indices` raise. `has_result` is whether they contain it."""
    start, reason_type = ("In", "in_lists") if has_result else ("Related to", "related_to_lists")
    return Reason(
        f"{start} the list {_quote_label(lists, indices[0])}", reason_type, _get_ids(lists, indices)
    )


def _quote_label(vocabulary: Vocabulary, index: int) -> str:
    """Returns the title or id on one line, in double quotes."""
    return '"' + " ".join(vocabulary.get_label(index).split()) + '"'


def _get_ids(vocabulary: Vocabulary, indices: Sequence[int]) -> list[str]:
    return [vocabulary.ids[index].as_py() for index in indices]
