"""Reports of what was used, what was saved, and who was slowed.

node.py (for a history) and fleet/ (for many nodes' files) each load their sums into the store in store.py.
build.py queries that store for a Report, which terminal.py, page.py and export.py then print.

To add a grouping, name it in groupings.py and give its query in HistoryReader._source. To add a sum, give
it a field in figures.Row and an entry in FIELD_OF_SUM, and fill it in rows.make_row. Merging then follows.
"""
