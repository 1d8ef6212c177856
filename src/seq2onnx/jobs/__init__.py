"""File jobs: a file of inputs becomes a file of results, in bounded memory and resumably."""
