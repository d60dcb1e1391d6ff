"""Opens a Parquet file whose bytes have already been read and checked."""

import pyarrow as pa
import pyarrow.parquet as pq


def open_parquet(data: bytes, verify_pages: bool = False) -> pq.ParquetFile:
    """Give Arrow its own copy of the bytes.

    Arrow's threads may let go of a file after `read` has returned. To free Python's bytes they need the interpreter's
    lock, and a thread that asks for it while Python exits aborts the process.
    """
    copy = pa.allocate_buffer(len(data))
    pa.FixedSizeBufferWriter(copy).write(data)
    return pq.ParquetFile(pa.BufferReader(copy), page_checksum_verification=verify_pages)
