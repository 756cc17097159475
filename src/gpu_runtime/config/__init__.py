"""The configuration: where it is, what it may say, and the values in force."""
