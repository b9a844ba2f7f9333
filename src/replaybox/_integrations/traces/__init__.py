"""Read what an agent did elsewhere: traces, lists of messages and vcrpy cassettes. Writing tasks is in `_importing`."""
