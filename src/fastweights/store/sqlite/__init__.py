"""The store's SQLite file. All of its SQL is here, behind named methods, and none decides what is kept."""
