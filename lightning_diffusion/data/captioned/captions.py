"""A caption's trigger word, and the tags at its ends that shuffling and tag dropout leave alone."""

import re
from typing import Self

_PLACEHOLDER = re.compile(r"\[trigger\]", re.IGNORECASE)


class PinnedCaption(str):
    """A caption that says itself how many of its first and last tags stay in place."""

    leading: int
    trailing: int

    @classmethod
    def of(cls, text: str, leading: int, trailing: int = 0) -> Self:
        caption = cls(text)
        caption.leading, caption.trailing = leading, trailing
        return caption


def tags_of(text: str) -> list[str]:
    return [tag.strip() for tag in text.split(",") if tag.strip()]


def mentions(text: str, trigger: str) -> bool:
    """Returns whether the trigger, or its placeholder, is in `text` other than as a part of a longer word."""
    return bool(_PLACEHOLDER.search(text) or re.search(_as_word(trigger), text))


def _as_word(text: str) -> str:
    return rf"(?<![A-Za-z0-9]){re.escape(text)}(?![A-Za-z0-9])"


def without_trigger(text: str, trigger: str | None, class_word: str | None) -> str:
    """Returns the caption with the class word for its trigger, as output preservation needs it; or else no caption."""
    return re.sub(_as_word(trigger), lambda _: class_word, text) if trigger and class_word else ""


def with_placeholder_filled(text: str, trigger: str | None) -> str:
    return _PLACEHOLDER.sub(lambda _: trigger, text) if trigger else text


def prepared_caption(text: str, trigger: str | None, separator: str | None, keep_tokens: int) -> str:
    """Returns the caption with its trigger, and without kohya's separators, which become pins.

    A first separator ends the tags that stay at the start, and a second begins those that stay at the end.
    """
    leading, trailing, original = keep_tokens, 0, text
    if separator and separator in text:
        head, middle, tail = (tags_of(part.replace(separator, ",")) for part in [*text.split(separator, 2), ""][:3])
        text, leading, trailing = ", ".join([*head, *middle, *tail]), len(head), len(tail)
    if trigger and not mentions(text, trigger):
        text, leading = f"{trigger}, {text}" if text else trigger, leading + len(tags_of(trigger))
    text = with_placeholder_filled(text, trigger)
    return original if text == original else PinnedCaption.of(text, leading, trailing)
