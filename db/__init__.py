"""The database: tables, migrations and queries. The only place with SQL."""
