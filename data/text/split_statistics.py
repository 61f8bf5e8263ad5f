"""What preprocessing counts for each split. The field names are keys of meta.json."""

from dataclasses import dataclass


@dataclass
class SplitStatistics:
    stories: int = 0  # documents, including chats
    tokens: int = 0
    bytes: int = 0
    records_read: int = 0
    empty_dropped: int = 0
    chats_read: int = 0
    unanswered_dropped: int = 0  # chats in which no assistant turn has text
    excluded_dropped: int = 0  # chats in which every reply is excluded from the loss
    replies_read: int = 0  # assistant turns
    replies_excluded: int = 0  # replies with an exclusion mark, such as "weight": 0
    replies_without_prompt: int = 0  # replies to a turn that was dropped, such as a lone image
    turns_read: int = 0
    turns_not_text: int = 0  # turns that are empty, or that lose a tool call or an image
    turns_changed_by_template: int = 0
    characters_repaired: int = 0
    surrogates_replaced: int = 0
    duplicates_removed: int = 0  # whole documents removed by deduplication
    shared_bytes_removed: int = 0  # bytes removed by deduplication

    @property
    def has_chats(self) -> bool:
        """Whether any chat was kept."""
        return self.chats_read > self.unanswered_dropped + self.excluded_dropped


# The summary prints a line for each of these fields that is not zero: its description, and its
# count as a fraction of the second field, if one is named.
REPORTED_COUNTS = {
    "empty_dropped": ("Empty documents and blank rows left out", "records_read"),
    "unanswered_dropped": ("Chats with no reply left out", "chats_read"),
    "replies_excluded": (
        "Replies excluded from the loss by a mark such as weight 0 or label false",
        "replies_read",
    ),
    "replies_without_prompt": (
        "Replies excluded from the loss because the turn that they answer has no text",
        "replies_read",
    ),
    "excluded_dropped": ("Chats with only excluded replies left out", "chats_read"),
    "turns_changed_by_template": ("Turns that the chat template trims or changes", "turns_read"),
    "turns_not_text": ("Turns whose tool call, image or blank was left out", "turns_read"),
    "characters_repaired": ("Mojibake characters repaired", None),
    "surrogates_replaced": ("Lone surrogates replaced", None),
}
