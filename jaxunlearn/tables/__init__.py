"""The one table reader: delimited text, Parquet, workbooks and data frames, read into named columns."""
