"""Reading and removing the properties of an XMP packet."""

from collections.abc import Iterator
from xml.dom import minidom
from xml.parsers.expat import ExpatError

GPANO = "http://ns.google.com/photos/1.0/panorama/"
_RDF = "http://www.w3.org/1999/02/22-rdf-syntax-ns#"

# Properties that point at data outside the packet, as the start of "namespace + name".
APPENDED_DATA = (
    "http://ns.adobe.com/hdr-gain-map/",
    "http://ns.apple.com/HDRGainMap/",
    "http://ns.google.com/photos/1.0/container/",
    "http://ns.google.com/photos/dd/1.0/",
    "http://ns.google.com/photos/1.0/camera/MotionPhoto",
    "http://ns.google.com/photos/1.0/camera/MicroVideo",
)
EXTENDED_PACKET = (
    "http://ns.adobe.com/xmp/note/HasExtendedXMP",
    "http://ns.google.com/photos/1.0/image/",
    "http://ns.google.com/photos/1.0/audio/",
    "http://ns.google.com/photos/1.0/depthmap/",
)


def _parse(packet: bytes) -> minidom.Document:
    """A packet that is not XML has no properties, here as in any viewer."""
    try:
        return minidom.parseString(packet.strip(b"\0 \t\r\n"))
    except ExpatError:
        return minidom.Document()


def _properties(
    document: minidom.Document,
) -> Iterator[tuple[minidom.Element, minidom.Attr | minidom.Element]]:
    """Each property with its holder. XMP writes one as an attribute or as an element."""
    for holder in document.getElementsByTagNameNS(_RDF, "Description"):
        for node in [*holder.attributes.values(), *holder.childNodes]:
            if isinstance(node, minidom.Attr | minidom.Element):
                yield holder, node


def values(packet: bytes, namespace: str) -> dict[str, str]:
    """The simple properties of one namespace, by name."""
    return {
        str(node.localName): "".join(child.nodeValue or "" for child in node.childNodes).strip()
        for _, node in _properties(_parse(packet))
        if node.namespaceURI == namespace
    }


def without(packet: bytes, prefixes: tuple[str, ...]) -> bytes:
    """The packet less those properties and their namespaces; the same bytes if it has none."""
    document = _parse(packet)
    found = False
    for holder, node in list(_properties(document)):
        if f"{node.namespaceURI}{node.localName}".startswith(prefixes):
            found = True
            if isinstance(node, minidom.Attr):
                holder.removeAttributeNode(node)
            else:
                holder.removeChild(node)
    if not found:
        return packet
    # Some readers take a declared namespace alone as the sign of a gain map.
    for element in document.getElementsByTagName("*"):
        for name, value in element.attributes.items():
            if name.startswith("xmlns:") and value.startswith(prefixes):
                element.removeAttribute(name)
    return "".join(child.toxml() for child in document.childNodes).encode()
