"""HTML and SVG as trees, so that whatever a service has said stays text."""

from typing import TypeAlias
from xml.etree.ElementTree import Element

from kernelserve_api.printing import escaped_lines

Child: TypeAlias = Element | str | None


def tag(name: str, /, *children: Child, **attributes: str | float) -> Element:
    """`name` may have classes, as in `td.number`. An attribute's `_` stands for `-`."""
    name, *classes = name.split(".")
    element = Element(name, {"class": " ".join(classes)} if classes else {})
    for key, value in attributes.items():
        element.set(key.replace("_", "-"), value if isinstance(value, str) else f"{value:.5g}")
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif child and len(element):
            element[-1].tail = (element[-1].tail or "") + escaped_lines(child)
        elif child:
            element.text = (element.text or "") + escaped_lines(child)
    return element
