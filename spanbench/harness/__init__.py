"""LoadGen passes, the system under test, and the supervisor of both."""
