"""Turn Python values into JSON data and back. Other packages import these names from `codec`."""
