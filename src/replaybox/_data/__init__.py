"""What users give and get: tasks, options, transcripts and outcomes. Nothing here runs a trial."""
