"""Runs in the user's own interpreter, which may be Python 3.8. Of lidaraudit, it imports only the guard."""
