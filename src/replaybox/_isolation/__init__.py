"""Keep each trial to itself: its clock, its connections, its threads and its child processes."""
