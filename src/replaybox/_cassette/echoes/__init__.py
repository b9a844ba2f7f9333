"""Put a trial's ignored values where the backend would have echoed them, if the recordings show where that is. Pure."""
