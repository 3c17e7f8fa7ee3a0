"""From settings to a verdict: which jobs run, and which of their findings count."""
