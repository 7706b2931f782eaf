"""Parse HPC Pack's XML. Namespaces and the case of names are ignored, and DTDs are rejected."""

from dataclasses import dataclass, field
from xml.parsers import expat

from farm.errors import InputError
from farm.model import limits
from farm.model.units import format_size
from farm.model.values import parse_integer, prefix_errors, quote_value

_MAX_DEPTH = 32
_LEGACY_NAMES = {
    "minimumnumberofprocessors": "mincores",
    "maximumnumberofprocessors": "maxcores",
    "depend": "dependson",
    "stdin": "stdinfilepath",
    "stdout": "stdoutfilepath",
    "stderr": "stderrfilepath",
    "askednodes": "requestednodes",
}


@dataclass
class Element:
    """An XML element. `unread` maps each attribute that has not been read to its original spelling."""

    name: str
    attributes: dict[str, str]
    unread: dict[str, str]
    children: list[Element] = field(default_factory=list)
    text_chunks: list[str] = field(default_factory=list)

    def find_all(self, *path: str) -> list[Element]:
        """Return the descendants at `path`, a sequence of element names."""
        elements = [self]
        for name in path:
            elements = [
                child for element in elements for child in element.children if child.name == name.lower()
            ]
        return elements

    def get_child_text(self, child: str) -> str:
        """Return the text of the children named `child`."""
        return "".join(chunk for element in self.find_all(child) for chunk in element.text_chunks)

    def get(self, name: str) -> str:
        """Return the attribute `name`, or "" if it is absent, and mark it as read."""
        self.unread.pop(name.lower(), None)
        return self.attributes.get(name.lower(), "").strip()

    def get_list(self, name: str) -> list[str]:
        """Return the items of a comma-separated attribute."""
        return [item.strip() for item in self.get(name).split(",") if item.strip()]

    def get_boolean(self, name: str, default: bool = False) -> bool:
        """Parse a boolean attribute."""
        text = self.get(name).lower()
        if text not in ("", "true", "false", "1", "0"):
            raise InputError(f"{name}={quote_value(text)} is not true or false")
        return text in ("true", "1") if text else default

    def get_integer(self, name: str, default: int = 0) -> int:
        """Parse a non-negative integer attribute."""
        with prefix_errors(name):
            return parse_integer(self.get(name) or default)


def _normalize_name(name: str) -> str:
    name = name.rpartition(":")[2].lower()
    return _LEGACY_NAMES.get(name, name)


def parse_document(content: bytes) -> Element:
    """Parse `content` and return the root element."""
    if len(content) > limits.SCRIPT_BYTES:
        raise InputError(
            f"the file exceeds {format_size(limits.SCRIPT_BYTES)}; use a sweep for similar tasks"
        )
    open_elements = [Element("", {}, {})]

    def start_element(name: str, raw_attributes: dict[str, str]) -> None:
        if len(open_elements) > _MAX_DEPTH:
            raise InputError("elements are nested too deeply for a job file")
        attributes = {
            key: value for key, value in raw_attributes.items() if not key.startswith(("xmlns", "xsi:"))
        }
        element = Element(
            _normalize_name(name),
            {_normalize_name(key): value for key, value in attributes.items()},
            {_normalize_name(key): key for key in attributes},
        )
        open_elements[-1].children.append(element)
        open_elements.append(element)

    def reject_doctype(*_: object) -> None:
        # Rejecting the DTD rules out entity expansion and external entities.
        raise InputError("a job file must not have a DOCTYPE; remove it")

    parser = expat.ParserCreate()
    parser.StartDoctypeDeclHandler = reject_doctype
    parser.StartElementHandler = start_element
    parser.EndElementHandler = lambda _: open_elements.pop()
    parser.CharacterDataHandler = lambda text: open_elements[-1].text_chunks.append(text)
    try:
        parser.Parse(content, True)
    except InputError:
        raise
    except (expat.ExpatError, LookupError, ValueError) as error:
        raise InputError(f"not valid XML: {error}; check that position and the declared encoding") from None
    return open_elements[0].children[0]
