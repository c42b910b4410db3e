# Only metrics.jsonl is written.
{}
