from spdlib.cli.workbook import workbook_files as workbook_files
