"""What the backends for served models share: the HTTP client and the record of a request."""
