"""Parses a chat record into turns, in each of the layouts in which chat data sets are saved."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .. import UserError

# Keys of a record. All are lowercase, and a dot stands for nesting.
TURN_LIST_KEYS = ("messages", "conversations", "conversation", "contents")
SYSTEM_KEYS = (
    "system",
    "system_prompt",
    "system_message",
    "system_instruction",
    "system_instruction.parts",
    "systeminstruction.parts",
)
RECORD_MARK_KEYS = ("label", "kto_tag", "weight")  # false or 0 excludes the record's replies
PROMPT_SUFFIX_KEYS = ("input", "context")  # appended to the prompt, after a blank line

# Keys of a turn.
ROLE_KEYS = ("role", "from")
CONTENT_KEYS = ("content", "value", "text", "parts")
TOOL_CALL_KEYS = ("tool_calls", "function_call")
# For each exclusion mark, the value that excludes the reply from the loss.
EXCLUDING_VALUES = {
    "weight": False,
    "label": False,
    "train": False,
    "training": False,
    "trainable": False,
    "loss": False,
    "loss_mask": False,
    "mask": True,
    "masked": True,
}
BOOLEAN_SPELLINGS = {"true": True, "yes": True, "false": False, "no": False}

TEXT_PART_TYPES = ("text", "input_text", "output_text")
ROLE_ALIASES = {
    "system": ("developer",),
    "user": ("human", "prompter"),
    "assistant": ("gpt", "chatgpt", "model", "bot", "chatbot", "ai"),
    "tool": ("observation", "function", "function_response", "tool_response", "ipython"),
}
STANDARD_ROLES = {alias: role for role, aliases in ROLE_ALIASES.items() for alias in aliases}
TOOL_CALL_ROLES = ("function_call", "function-call", "tool_call", "tool_calls")


class Turn(NamedTuple):
    role: str
    content: str
    has_non_text: bool = False  # such as a tool call or an image, which is dropped
    is_excluded: bool = False  # by a mark such as "weight": 0


def normalize_key(name: str) -> str:
    return name.strip().casefold()


def is_missing(value: object) -> bool:
    return value is None or value != value or value in ("", [], {})  # pandas writes NaN for null


def is_chat(value: object) -> bool:
    """Return True for a list of turns: objects, of which at least one has a role."""
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        return False
    return any(normalize_key(key) in ROLE_KEYS for item in value for key in item)


def pop_first(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    """Remove and return the first value under `keys` that is not missing, or else None."""
    for key in keys:
        if not is_missing(fields.get(key)):
            return fields.pop(key)
    return None


def parse_content(content: Any) -> tuple[str, bool]:
    """Return the text of a string or of a list of content parts, and whether any was not text."""
    if is_missing(content):
        return "", False
    if isinstance(content, list):
        parts = [parse_content(part) for part in content]
        return "".join(text for text, _ in parts), any(non_text for _, non_text in parts)
    if isinstance(content, dict):
        part_type = normalize_key(str(content.get("type") or "text"))
        is_text = part_type in TEXT_PART_TYPES and not content.get("thought")
        if is_text and any(content.get(key) is not None for key in CONTENT_KEYS):
            return parse_content(pop_first(dict(content), CONTENT_KEYS))
        return "", True
    if type(content) not in (str, int, float):
        raise UserError(
            f"has a turn of type {type(content).__name__}, not text. Save it as a string."
        )
    return str(content), False


@dataclass
class ChatParser:
    """Parses the chats of one file, and collects the names of what it does not train on."""

    ignored_keys: dict[str, None] = field(default_factory=dict)  # these three are ordered sets
    tool_call_roles: dict[str, None] = field(default_factory=dict)
    context_roles: dict[str, None] = field(default_factory=dict)
    label_values: set[bool | None] = field(default_factory=set)  # None: not a boolean

    def parse_record(self, fields: dict[str, Any], key: str, reply_key: str = "") -> list[Turn]:
        """`fields[key]` is a list of turns, or a prompt whose reply is `fields[reply_key]`.

        Each field that is read is removed from `fields`. The rest are reported as ignored.
        """
        main_value = fields.pop(key)
        self.check_label(fields.get("label"))
        is_excluded = self.pop_exclusion_marks(fields, RECORD_MARK_KEYS)

        turns = []
        system_prompt, _ = parse_content(pop_first(fields, SYSTEM_KEYS))
        if system_prompt.strip():
            turns.append(Turn("system", system_prompt))
        turns += self.parse_history(fields.pop("history", None))
        if is_chat(main_value):
            turns += map(self.parse_turn, main_value)
        else:
            turns.append(self.parse_prompt(main_value, fields))
        if reply_key:
            turns = self.append_reply(turns, fields.pop(reply_key))

        self.record_ignored_keys(fields)
        if is_excluded:
            return [turn._replace(is_excluded=True) for turn in turns]
        return turns

    def parse_prompt(self, prompt: Any, fields: dict[str, Any]) -> Turn:
        values = [prompt, *(fields.pop(key, None) for key in PROMPT_SUFFIX_KEYS)]
        parts = [parse_content(value) for value in values]
        text = "\n\n".join(text for text, _ in parts if text.strip())
        return Turn("user", text, any(non_text for _, non_text in parts))

    def append_reply(self, turns: list[Turn], reply: Any) -> list[Turn]:
        if is_chat(reply):
            reply_turns = [self.parse_turn(turn) for turn in reply]
            if reply_turns[: len(turns)] == turns:  # some data sets repeat the prompt in the reply
                return reply_turns
            return turns + reply_turns
        if isinstance(reply, list) and sum(isinstance(item, str) for item in reply) > 1:
            raise UserError(f"has a list of {len(reply)} replies. Keep one, as a string.")
        return [*turns, Turn("assistant", *parse_content(reply))]

    def parse_history(self, history: Any) -> list[Turn]:
        """Parse a list of turns, or of [prompt, reply] pairs."""
        if is_missing(history) or history == "[]":
            return []
        if isinstance(history, str):
            raise UserError("holds a history that was saved as text. Save it as JSON Lines.")
        if is_chat(history):
            return [self.parse_turn(turn) for turn in history]
        is_list = isinstance(history, list)
        if not is_list or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            raise UserError("holds a history of another form. Make it a list of [prompt, reply].")
        turns = []
        for prompt, reply in history:
            turns.append(Turn("user", *parse_content(prompt)))
            turns.append(Turn("assistant", *parse_content(reply)))
        return turns

    def parse_turn(self, turn: dict[str, Any]) -> Turn:
        fields = {normalize_key(key): value for key, value in turn.items()}
        role = pop_first(fields, ROLE_KEYS) or fields.get("type")
        if not isinstance(role, str) or not role.strip():
            raise UserError("has a turn with no role. Give each turn a 'role' and a 'content'.")
        name = " ".join(normalize_key(role).split())
        if name in TOOL_CALL_ROLES:
            self.tool_call_roles[name] = None
            return Turn(name, "", has_non_text=True)
        role = STANDARD_ROLES.get(name, name)
        if role not in ("system", "user", "assistant"):
            self.context_roles[name] = None

        has_tool_call = any(fields.get(key) for key in TOOL_CALL_KEYS)
        is_excluded = self.pop_exclusion_marks(fields, tuple(EXCLUDING_VALUES))
        lacks_content = fields and not any(key in fields for key in CONTENT_KEYS)
        if lacks_content and role in ("user", "assistant") and not has_tool_call:
            raise UserError(
                f"has a turn with no 'content' key, but {next(iter(fields))[:40]!r}. "
                "Rename the key that holds its text to 'content'."
            )
        content = pop_first(fields, CONTENT_KEYS)
        if isinstance(content, list):
            is_excluded |= self.parse_part_marks(content)
        text, has_non_text = parse_content(content)
        self.record_ignored_keys(fields)
        return Turn(role, text, has_non_text or has_tool_call, is_excluded)

    def parse_part_marks(self, parts: list[Any]) -> bool:
        """Return True if a mark on any content part excludes it, and with it the whole reply."""
        is_excluded = False
        for part in parts:
            if isinstance(part, dict):
                marks = {key: part[key] for key in EXCLUDING_VALUES if key in part}
                is_excluded |= self.pop_exclusion_marks(marks, tuple(EXCLUDING_VALUES))
                self.record_ignored_keys(marks)
        return is_excluded

    def pop_exclusion_marks(self, fields: dict[str, Any], keys: tuple[str, ...]) -> bool:
        """Return True if a mark excludes the reply. A mark that is no boolean, such as a weight of
        0.5, stays in `fields`, and so is reported as ignored."""
        is_excluded = False
        for key in keys:
            if key in fields and (value := parse_boolean(fields[key])) is not None:
                del fields[key]
                is_excluded |= value == EXCLUDING_VALUES.get(key, False)
        return is_excluded

    def check_label(self, label: Any) -> None:
        """Reject class labels, whose class 0 would otherwise be read as an exclusion mark."""
        if not is_missing(label):
            self.label_values.add(parse_boolean(label))
        if {False, None} <= self.label_values:
            raise UserError(
                "makes 'label' ambiguous: 0 or false excludes a reply, but the file has other "
                "labels than true and false. If they are classes, rename or remove that key."
            )

    def record_ignored_keys(self, fields: dict[str, Any]) -> None:
        for key, value in fields.items():
            if not is_missing(value):
                self.ignored_keys[key] = None


def parse_boolean(value: object) -> bool | None:
    """Return None if `value` is no boolean. A CSV file has "False" or "0.00" for JSON's false."""
    text = normalize_key(str(value))
    try:
        return {0.0: False, 1.0: True}.get(float(text))
    except ValueError:
        return BOOLEAN_SPELLINGS.get(text)
