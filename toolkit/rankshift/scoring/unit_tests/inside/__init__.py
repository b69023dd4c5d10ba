"""The programs that run in the sandbox, as plain files under whichever Python it has."""
