"""The lock: asking the user's SPT for it, storing it, and telling when it is out of date."""
