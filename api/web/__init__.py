"""The web page: static files, which read all their data from /v1."""
