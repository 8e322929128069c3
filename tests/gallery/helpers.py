"""Direct access to a gallery's file, independent of the code under test."""

import sqlite3
from contextlib import closing


def execute_sql(path, statement):
    """Run one statement in its own connection, and return its rows."""
    with closing(sqlite3.connect(path)) as connection, connection:
        return connection.execute(statement).fetchall()


def dump_database(path):
    """Return the schema and every row as SQL, after checking the file's integrity."""
    assert execute_sql(path, "PRAGMA integrity_check") == [("ok",)]
    with closing(sqlite3.connect(path)) as connection:
        return sorted(connection.iterdump())
