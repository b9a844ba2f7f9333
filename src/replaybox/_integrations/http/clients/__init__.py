"""One module for each HTTP library: it reads that library's requests and makes its responses."""
