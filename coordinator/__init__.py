"""Rounds: selection, verification, policies, aggregation, settlement and the HTTP API."""
