"""Praat's and ELAN's files."""

from xml.sax.saxutils import escape

from tests.support.media_files import write_text


def textgrid(path, tiers, short=False):
    lines = ["xmin = 0", "xmax = 4", "<exists>" if short else "tiers? <exists>", f"size = {len(tiers)}", "item []:"]
    for number, (name, intervals) in enumerate(tiers.items(), 1):
        lines += [f"item [{number}]:", 'class = "IntervalTier"', f'name = "{name}"', "xmin = 0", "xmax = 4"]
        lines.append(f"intervals: size = {len(intervals)}")
        for index, (start, end, words) in enumerate(intervals, 1):
            quoted = words.replace('"', '""')
            lines += [f"intervals [{index}]:", f"xmin = {start}", f"xmax = {end}", f'text = "{quoted}"']
    if short:
        lines = [line.split(" = ")[-1] for line in lines if not line.endswith(":")]
    return write_text(path, 'File type = "ooTextFile"', 'Object class = "TextGrid"', "", *lines)


def elan(path, tiers, origins=None):
    """`tiers` maps a tier's XML attributes to its spans in milliseconds, each of which may end with a text."""
    slots, body = [], []
    for attributes, spans in tiers.items():
        body.append(f'<TIER LINGUISTIC_TYPE_REF="t" {attributes}>')
        for span in spans:
            text = escape(span[2]) if span[2:] else ""
            at = len(slots)
            slots += [f'<TIME_SLOT TIME_SLOT_ID="ts{at + k}" TIME_VALUE="{ms}"/>' for k, ms in enumerate(span[:2])]
            body.append(
                f'<ANNOTATION><ALIGNABLE_ANNOTATION ANNOTATION_ID="a{at}" TIME_SLOT_REF1="ts{at}" '
                f'TIME_SLOT_REF2="ts{at + 1}"><ANNOTATION_VALUE>{text}</ANNOTATION_VALUE>'
                "</ALIGNABLE_ANNOTATION></ANNOTATION>"
            )
        body.append("</TIER>")
    return write_text(
        path,
        '<?xml version="1.0" encoding="UTF-8"?>',
        '<ANNOTATION_DOCUMENT VERSION="3.0" xmlns:xsi="http://www.w3.org/2001/XMLSchema-instance"',
        ' xsi:noNamespaceSchemaLocation="EAFv3.0.xsd"><HEADER TIME_UNITS="milliseconds">',
        *(f'<MEDIA_DESCRIPTOR MEDIA_URL="file:///C:/x/{n}" TIME_ORIGIN="{ms}"/>' for n, ms in (origins or {}).items()),
        *("</HEADER><TIME_ORDER>", *slots, "</TIME_ORDER>", *body, "</ANNOTATION_DOCUMENT>"),
    )
