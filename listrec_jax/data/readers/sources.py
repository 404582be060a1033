"""The URLs, checksums and citations of the public data sets."""

from typing import NamedTuple

_BUNDLE_URL = "https://raw.githubusercontent.com/HappyPointer/MultiCBR/744cec8e22f193631d8bdd84050f00edf6f11184/datasets"
_ATTLIST_URL = (
    "https://raw.githubusercontent.com/heyunh2015/AttList/9771fbfe67aa097f81d5a006f61431bbd5c3774e"
    "/AttList_cikm2019/data"
)
_STACK_EXCHANGE_URL = "https://archive.org/download/stackexchange/"
_DOMAIN_SUFFIXES = {
    **dict.fromkeys(
        ("askubuntu", "serverfault", "stackapps", "stackexchange", "stackoverflow", "superuser"), ".com"
    ),
    **dict.fromkeys(("com", "net"), ""),
    "mathoverflow": ".net",
}

_SPLIT_CITATION = "Split of Ma et al., CrossCBR (KDD 2022), as distributed with MultiCBR."
_ATTLIST_CITATION = (
    "He, Wang, Niu and Caverlee. A Hierarchical Self-Attentive Model for Recommending User-Generated Item "
    "Lists. CIKM 2019."
)

type Checksums = dict[str, tuple[int, str] | None]  # size and SHA-256 by file name; None if not pinned

_YOUSHU: Checksums = {
    "bundle_item.txt": (1844454, "e7945f0579c117bb1051d35558a101337b36431be1c14f029e5d00b5670ab657"),
    "user_bundle_test.txt": (93865, "0422bdd824871cb67738efe8d7d7a7898a3f0e9111565b217495c122f073aadf"),
    "user_bundle_train.txt": (331589, "7d7c4849e10f55225ea9ca4e875122012a3afadd6ec93202653723e82630d6b5"),
    "user_bundle_tune.txt": (49984, "89b7b5eb746a6b564afadc28443ce618b6cbf0684b4d828fa647548db0760e91"),
    "user_item.txt": (1458987, "fd785c3293cd639e4b9dbb9b87ac3778106c5605824ed29d5f61105ed04303fb"),
}  # fmt: skip
_SPOTIFY: Checksums = {
    "listItem_spotify.txt": (3859968, "94fbc6737730d2012c8b2d40b56c45f5a487f6d8978fcbf56936f5b8073a4fcf"),
    "test.txt": (121221, "8d68b800a5f51a022152254ac73a7d7401d95a08583ec27df72c0a4ec3fbb20c"),
    "train.txt": (974874, "cc75bf54fa2ba82291d338732ef9ba5a4299d67ee9460f3533e524b2695dc845"),
    "validation.txt": (122932, "3ef7f8df817bcd858fd8347b23790b41bfdc5e05a01b51c4ce25c0b076418d9c"),
}  # fmt: skip


class Source(NamedTuple):
    url: str  # the prefix of each file's URL
    files: Checksums
    citation: str


def _make_attlist_source(name: str) -> Source:
    files = (f"listItem_{name}.txt", "train.txt", "validation.txt", "test.txt")
    return Source(f"{_ATTLIST_URL}/{name}/", dict.fromkeys(files), _ATTLIST_CITATION)


SOURCES = {
    "youshu": Source(
        f"{_BUNDLE_URL}/Youshu/", _YOUSHU, f"Chen, Liu, He, Gao and Zheng, IJCAI 2019. {_SPLIT_CITATION}"
    ),
    "netease": Source(
        f"{_BUNDLE_URL}/NetEase/", dict.fromkeys(_YOUSHU), f"Cao et al., SIGIR 2017. {_SPLIT_CITATION}"
    ),
    "ifashion": Source(
        f"{_BUNDLE_URL}/iFashion/", dict.fromkeys(_YOUSHU), f"Chen et al., KDD 2019. {_SPLIT_CITATION}"
    ),
    "spotify": Source(f"{_ATTLIST_URL}/spotify/", _SPOTIFY, _ATTLIST_CITATION),
    "goodreads": _make_attlist_source("goodreads"),
    "zhihu": _make_attlist_source("zhihu"),
}


def make_stack_exchange_source(site: str) -> Source:
    """Takes a site's short name or its domain. Dumps change, so no checksum is pinned.

    >>> [*make_stack_exchange_source("unix").files, *make_stack_exchange_source("mathoverflow").files]
    ['unix.stackexchange.com.7z', 'mathoverflow.net.7z']
    """
    domain = site + _DOMAIN_SUFFIXES.get(site.rpartition(".")[2], ".stackexchange.com")
    # Only Stack Overflow has one archive for each table.
    file_name = f"{domain}-Posts.7z" if domain == "stackoverflow.com" else f"{domain}.7z"
    return Source(_STACK_EXCHANGE_URL, {file_name: None}, f"The contributors to {domain}, under CC BY-SA.")
