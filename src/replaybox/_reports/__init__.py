"""What people and CI read, all made from one stored run."""
