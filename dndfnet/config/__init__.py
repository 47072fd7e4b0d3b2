"""The types and limits of every setting. Their values live in conf/."""
