"""The log of a run or a live directory: its edits, and the restrictions that tables have stated."""
