"""Arrow's threads must never hold Python's memory, since freeing it while Python exits aborts the process."""

import ast
import re
import sys

import pyarrow as pa
import pyarrow.parquet as pq

from egocache.files.parquet import open_parquet
from tests.support.modules import MODULES


def test_an_open_file_holds_nothing_of_python_s():
    table = pa.table({"a": [1, 2, 3], "b": ["x", "y", "z"]})
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink)
    data = sink.getvalue().to_pybytes()
    references = sys.getrefcount(data)
    file = open_parquet(data)
    assert sys.getrefcount(data) == references
    assert file.read() == table


def test_no_other_module_lends_bytes_to_arrow_s_readers():
    lending = re.compile(r"\b(BufferReader|PythonFile)\(")
    lenders = [module for module, tree in MODULES.items() if lending.search(ast.unparse(tree))]
    assert lenders == ["egocache.files.parquet"]
