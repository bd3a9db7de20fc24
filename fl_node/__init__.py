"""A participant: joins, trains, uploads and keeps its receipts."""
