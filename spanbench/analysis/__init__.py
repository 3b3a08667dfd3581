"""Tables, statistics and comparisons over run folders."""
