"""Enroll and identify faces in PostgreSQL with pgvector, without storing a photo.

pip install "psycopg[binary]" pgvector
python examples/postgres.py postgresql:///people enroll Ada ada.jpg
python examples/postgres.py postgresql:///people identify visitor.jpg
"""

import argparse
import sys
from pathlib import Path

import psycopg
from pgvector.psycopg import register_vector

import facewarp as fw

SCHEMA = """
CREATE TABLE IF NOT EXISTS faces (person text NOT NULL, embedding vector(384) NOT NULL, template bytea NOT NULL);
CREATE INDEX IF NOT EXISTS faces_by_person ON faces (person);
CREATE INDEX IF NOT EXISTS faces_by_embedding ON faces USING hnsw (embedding vector_cosine_ops);
SET hnsw.ef_search = 400;  -- the index is approximate, and by default returns at most 40 rows
"""
# Every template of the people who own the nearest faces: the number of a person's photos counts in their score.
CANDIDATE_QUERY = """
SELECT person, array_agg(template) FROM faces
WHERE person IN (SELECT person FROM faces ORDER BY embedding <=> %s LIMIT 100)
GROUP BY person
"""


def prepare_database(connection: psycopg.Connection) -> None:
    connection.execute("CREATE EXTENSION IF NOT EXISTS vector")
    register_vector(connection)
    connection.execute(SCHEMA)


def enroll_photo(connection: psycopg.Connection, person: str, photo: Path) -> None:
    template = fw.extract_template(photo)
    if template.quality_failure:
        raise fw.EnrolmentError(f"{photo}: {template.quality_failure}")
    connection.execute("INSERT INTO faces VALUES (%s, %s, %s)", (person, template.embedding, template.to_bytes()))


def identify_photo(connection: psycopg.Connection, photo: Path) -> fw.Match:
    probe = fw.extract_template(photo)
    rows = connection.execute(CANDIDATE_QUERY, [probe.embedding])
    candidates = {person: [fw.Template.from_bytes(data) for data in templates] for person, templates in rows}
    # This scans an index. A large deployment would keep the count.
    ((person_count,),) = connection.execute("SELECT count(DISTINCT person) FROM faces")
    return fw.match_templates(probe, candidates, gallery_size=person_count)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("database", help="a connection string")
    commands = parser.add_subparsers(dest="command", required=True)
    enroll_parser = commands.add_parser("enroll")
    enroll_parser.add_argument("person")
    for command_parser in enroll_parser, commands.add_parser("identify"):
        command_parser.add_argument("photos", nargs="+", type=Path)
    options = parser.parse_args(arguments)
    with psycopg.connect(options.database) as connection:
        prepare_database(connection)
        for photo in options.photos:
            if options.command == "enroll":
                enroll_photo(connection, options.person, photo)
            else:
                match = identify_photo(connection, photo)
                print(f"{photo.name}\t{match.person or match.status}\t{match.score:.2f}")


if __name__ == "__main__":
    try:
        main()
    except (fw.FacewarpError, psycopg.Error) as error:
        sys.exit(str(error))
