from spdlib.store import spreadsheet_text as spreadsheet_text
