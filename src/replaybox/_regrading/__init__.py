"""Grade a stored run again, and check its graders against themselves and against a person."""
