"""Give each trial its own copy of a PostgreSQL database. `pool` is the way in, and `tables` what graders get."""
