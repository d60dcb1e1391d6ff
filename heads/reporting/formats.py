"""The files that a table can be written as."""

from heads.reporting.latex import as_latex
from heads.reporting.table import as_csv, as_markdown

# By suffix, the writer and the encoding. Excel reads a CSV as UTF-8 only after a byte-order mark.
TABLE_FORMATS = {"csv": (as_csv, "utf-8-sig"), "md": (as_markdown, "utf-8"), "tex": (as_latex, "utf-8")}
