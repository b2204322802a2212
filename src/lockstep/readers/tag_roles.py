"""What a tag such as B-PER says: its role in an entity, and the entity's type."""

import re
from functools import lru_cache

_ROLES = dict(zip("BIESLUMW", "BIESESIS", strict=True))
_ROLE_FIRST = re.compile(r"(?P<role>[BIESLUMW])(?:[-_](?P<type>.+))?", re.IGNORECASE)
_ROLE_LAST = re.compile(r"(?P<type>.+)[-_](?P<role>[BIESLUMW])")
OUTSIDE = ("O", "o", "0")


def role_match(tag: str) -> re.Match[str] | None:
    """With the groups `role` and `type`, if the tag has a role."""
    return _ROLE_FIRST.fullmatch(tag) or _ROLE_LAST.fullmatch(tag)


@lru_cache(maxsize=8192)
def role_and_type(tag: str) -> tuple[str, str]:
    """A tag's role, which is B(egin), I(nside), E(nd), S(ingle) or O(utside), and its entity's type.

    A tag with no role is inside, so that a run of it is one entity.
    """
    if tag in OUTSIDE:
        return "O", ""
    match = role_match(tag)
    return (_ROLES[match["role"].upper()], match["type"] or "") if match else ("I", tag)
