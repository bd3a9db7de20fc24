"""Markdown output."""


def format_markdown_table(rows: list[list[str]]) -> str:
    """Return `rows`, the first of which is the header, as a table that ends in a newline."""
    header, *body = (f"| {' | '.join(row)} |" for row in rows)
    return "\n".join([header, "|" + " --- |" * len(rows[0]), *body, ""])
