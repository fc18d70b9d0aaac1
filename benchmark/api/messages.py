"""A message names an option by its flag, as in "Give --data-dir DIR". A Python caller reads "Give data_dir=DIR"."""

from rvbench.options import FLAGS, USES

_KEYWORDS = {flag: name for name, flag in FLAGS.items()}
_PUNCTUATION = ".,;:)"


def with_keywords(message: str) -> str:
    """Only a whole word that is a flag in the table of options changes. A command in backticks stays as it is."""
    lines = (enumerate(line.split("`")) for line in message.split("\n"))
    return "\n".join("`".join(part if place % 2 else _reworded(part) for place, part in parts) for parts in lines)


def _reworded(text: str) -> str:
    words, reworded = text.split(" ")[::-1], []
    while words:
        word = words.pop()
        flag = word.lstrip("(").rstrip(_PUNCTUATION)
        if name := _KEYWORDS.get(flag):
            value = words[-1].rstrip(_PUNCTUATION) if words and word.endswith(flag) else ""
            if _is_value(value, name):
                word = word.replace(flag, f"{name}={_in_python(value)}") + words.pop()[len(value) :]
            else:
                word = word.replace(flag, f"`{name}`")
        reworded.append(word)
    return " ".join(reworded)


def _is_value(word: str, name: str) -> bool:
    """A plain word goes on with the sentence, unless the table lists it among the option's values."""
    shown = USES[name][0].value
    is_plain = (word.isalpha() and word.islower()) or word[:1] in ("", "(", "-")
    return bool(shown) and (word in shown.split("|") or not is_plain)


def _in_python(value: str) -> str:
    key, equals, setting = value.partition("=")
    if equals:
        return f'{{"{key}": {_in_python(setting)}}}'
    is_bare = (value.isalpha() and value.isupper()) or value.replace(".", "").replace("/", "").isdigit()
    return value if is_bare else f'"{value}"'
