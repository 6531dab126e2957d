"""PDF pages and their text, read by PDFium in subprocesses."""
