"""Runs file jobs, which turn a file of inputs into a file of results, resumably and in bounded memory."""
