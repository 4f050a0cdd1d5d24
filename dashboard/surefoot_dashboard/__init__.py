"""The dashboard: pages, templates and static files."""
