"""These names are in `csv_files`."""

from tf_equivariant.data.csv_files import Table, read_table, read_text, unescaped

__all__ = ["Table", "read_table", "read_text", "unescaped"]
