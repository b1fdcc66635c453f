"""The store's SQLite file. All of its SQL is here, behind named methods, and none decides what is kept.

tables     `TenantTables` reads and writes one tenant's rows
database   `Database` is the connection
schema     the tables, and the migration from each earlier version
private    the rows of texts, vectors and labels, which can be erased in place
"""
