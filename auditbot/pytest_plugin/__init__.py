"""The code that runs inside a user's pytest process."""
