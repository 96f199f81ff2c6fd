"""`summary`: a table of a module's layers."""
