"""One module per topic. Its `describe(audit)` gives the topic's words, test cases and JSON, or an empty part."""
