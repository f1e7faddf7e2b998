"""Single events: their kinds, their schemas and how their values are spelled."""
