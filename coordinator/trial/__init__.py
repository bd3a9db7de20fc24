"""Trial verdicts: the policy judges one update on the first model, before its author stakes."""
