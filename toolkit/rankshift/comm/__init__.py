"""How the ranks of a job reach one another."""
