"""One benchmark of everything.

__main__  the options
cases     what a row is, and what the rows share
runner    times the rows, keeps their results, and prints the table

Every other file has a function `cases(bench)`, which yields its rows.
"""
