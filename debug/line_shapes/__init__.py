"""`ranvier shapes`: a program's lines, each with the shapes that it made.

`source` splits a file into statements, `tracer` reads each statement's value once it has run,
`listing` keeps a few shapes for each, and `formats` prints them.
"""
