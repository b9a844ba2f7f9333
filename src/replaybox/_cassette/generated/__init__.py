"""Ids and times that the backend generates afresh: tell which live value is which recorded one. Pure."""
