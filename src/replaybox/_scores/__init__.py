"""From counts of trials to metrics, their intervals and the gate. Nothing here knows what a trial did."""
